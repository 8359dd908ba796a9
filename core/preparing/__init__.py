"""Traces an algorithm at launch, to find what can run natively and to spare other processes the work."""
