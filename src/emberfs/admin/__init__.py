"""Checking a running cluster, and mending what can be mended."""
