"""One run: its plan, its shared memory, its directory, and what the user sees of it."""
