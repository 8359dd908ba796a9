"""The kernels that traced programs run on, and the machine that runs a list of them without the GIL."""
