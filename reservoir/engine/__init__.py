"""One open file: who writes to it and when, its maintenance, and what it reports about itself."""
