"""Benchmarks that measure the Python API and any directory with the same code."""
