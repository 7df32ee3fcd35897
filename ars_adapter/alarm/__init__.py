"""The background pass over one account, and the only code that writes or removes objects."""
