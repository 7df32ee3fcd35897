"""The tables, settings, errors and rules that every other layer shares. None of it does I/O."""
