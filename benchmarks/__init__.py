"""Drivers that measure emberfs beside other file systems. Run them from the checkout's root."""
