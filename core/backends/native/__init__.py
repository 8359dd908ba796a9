"""The native backend, which runs traced programs on flat arrays of weights.

It imports PyTorch only if it has to trace something itself, or to make a call that no program can stand for.
"""
