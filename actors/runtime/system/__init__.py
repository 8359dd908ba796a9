"""What a run holds of the operating system, and gives back: processes and file descriptors."""
