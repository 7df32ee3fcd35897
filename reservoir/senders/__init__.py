"""How webhook senders prove who they are, for both the server and the forwarder."""
