"""The routing table and retried chunk calls, for client, meta and storage alike."""
