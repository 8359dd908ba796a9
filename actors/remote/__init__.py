"""Lets other hosts take part in a run.

`head/` has the gateway, which stands in for those hosts on the head. `host/` has the relay, which stands
in for the head on each attached host. The modules here are what both ends use: the key, the sockets, the
handshake, and the form of a channel that crosses the network. The messages themselves are in `protocol`.
"""
