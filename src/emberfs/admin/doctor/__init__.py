"""What `emberfs doctor` examines. A check is a function that yields findings."""
