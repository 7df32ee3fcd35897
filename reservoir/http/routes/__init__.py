"""The handlers: a file for each role, the dashboard, and the OpenAPI description."""
