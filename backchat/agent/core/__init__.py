"""Everything that decides. Nothing here waits, reads a clock or imports asyncio."""
