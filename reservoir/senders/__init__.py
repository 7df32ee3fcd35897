"""Senders: how each proves a request, names it and is answered. `http/` and `forward/` use it."""
