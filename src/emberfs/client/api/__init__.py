"""The public calls, by path and for asyncio. `emberfs.aio` exports them."""
