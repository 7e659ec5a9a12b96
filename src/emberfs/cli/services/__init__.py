"""What `emberfs serve` needs to run one service: its settings, its parts and its process."""
