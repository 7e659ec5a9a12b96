"""The mount: a thin adapter from libfuse to the client."""
