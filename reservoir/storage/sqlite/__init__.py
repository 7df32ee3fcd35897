"""SQLite itself: connections, their errors, the schema, and callers' own SQL."""
