"""emberfs: a distributed file system for AI training and inference."""
