"""The tools, with a module for each kind of record (a "noun"): sessions, leases, runs and so on."""
