"""How a full disk still drains."""
