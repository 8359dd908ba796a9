"""Long checks of a run on several hosts, which are network namespaces of this machine."""
