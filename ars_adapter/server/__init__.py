"""Serving many accounts over HTTP: each is opened on demand, with its own alarms and verifies."""
