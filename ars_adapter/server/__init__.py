"""Many accounts in one process: opened on demand, each with alarms and verifies of its own."""
