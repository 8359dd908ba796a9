"""Actors, their drivers, transport, shared memory and supervision. Knows nothing of RL."""
