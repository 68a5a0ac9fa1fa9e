"""The asyncio graph: stages, the bounded channels between them, and what schedules and plays their work."""
