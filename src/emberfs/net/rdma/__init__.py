"""Payloads by one-sided RDMA, beside a frame connection. docs/rdma.md has the protocol."""
