"""One disk: the chunk engine, chain replication, resync and scrub."""
