"""One open file: who writes to it and when, its upkeep, and what it reports about itself."""
