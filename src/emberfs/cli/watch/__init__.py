"""The parts of `emberfs top`."""
