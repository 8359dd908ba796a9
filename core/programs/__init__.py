"""Turns a traced `Program` into instructions for the native kernels, and runs them, all without PyTorch.

`lowering` looks up each of PyTorch's operations in `operations`, `simplify` removes and fuses instructions,
`memory` gives their results places in one arena, and `encoding` arranges their loops. A `schedule` is the
outcome of those steps, and an `executable` runs it.
"""
