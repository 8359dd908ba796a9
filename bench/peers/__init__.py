"""Each peer doing our workloads, in a virtual environment of its own (`install`)."""
