"""One module for each noun. A decorated method is both a typed method and a tool."""
