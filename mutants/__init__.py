"""Breaks the algorithms one way at a time, to show that their tests can fail."""
