"""Leadership, leases, the chain table and placement."""
