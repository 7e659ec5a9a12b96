"""A package, so that its cluster stops after its last test."""
