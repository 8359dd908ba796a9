"""Collectors on other hosts: the key, the wire protocol, and the life of an attached host."""
