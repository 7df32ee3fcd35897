"""The downstreams that events can be sent to. `base.py` says what each must provide."""
