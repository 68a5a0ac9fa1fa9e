"""Timed speech, and what all voices share: lexicons, a cache and visemes."""
