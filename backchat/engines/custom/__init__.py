"""Adapters for engines from outside backchat: entry points, and instances passed to `Agent`."""
