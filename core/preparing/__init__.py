"""Traces an algorithm before it runs, to find what can run natively and to spare other processes the tracing."""
