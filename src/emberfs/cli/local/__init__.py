"""The cluster that `emberfs up` runs on one machine: its directory and its supervisor."""
