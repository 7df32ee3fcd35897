"""One account's database: its tables, and the reads and writes under every tool."""
