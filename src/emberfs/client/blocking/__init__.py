"""The blocking front: the asyncio API, run on a thread. `emberfs` exports it."""
