"""The live page of `repertory dashboard`, and the same figures for Prometheus."""
