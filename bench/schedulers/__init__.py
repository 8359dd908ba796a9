"""Checks with real schedulers that are too slow for the tests, or need programs that those lack."""
