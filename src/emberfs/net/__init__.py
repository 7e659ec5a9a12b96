"""Frames over TCP, gRPC, and the dispatch that both share."""
