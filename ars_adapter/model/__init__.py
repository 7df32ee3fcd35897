"""Values and rules. Nothing here does any I/O."""
