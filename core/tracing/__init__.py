"""Makes a program from one call of a PyTorch function, and knows for how long that program may stand for it.

`recorder` notes what the call does to tensors, `watcher` notes what Python state it depends on, and
`function` chooses at each later call between the program, a new trace and PyTorch.
"""
