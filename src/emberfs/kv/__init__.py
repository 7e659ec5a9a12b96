"""One small ordered, transactional key-value interface, and an adapter per engine."""
