"""The namespace, client sessions and the collector, over the key-value interface."""
