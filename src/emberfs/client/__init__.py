"""The client: an async, inode-level core, and the file API built on it."""
