"""The forwarder's decisions, with no I/O and no clock. Start at `policy.py`."""
