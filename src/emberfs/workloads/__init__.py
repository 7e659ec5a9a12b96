"""What AI jobs need of a file system, built on the public client API alone."""
