"""What `make bench` runs: emberfs, its peers and the machine's limits, side by side."""
