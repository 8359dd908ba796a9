"""Benchmarks, long checks, and the peers doing the same work. docs/performance.md has the results."""
