"""What the `reservoir` and `ars` commands share. It is not public."""
