"""Models for voice activity and the end of a turn."""
