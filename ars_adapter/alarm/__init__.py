"""The alarm: an account's background pass, and the only code that writes or removes objects."""
