"""Dumps of the metadata, and loading them."""
