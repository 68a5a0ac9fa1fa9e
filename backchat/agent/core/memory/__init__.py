"""A character's history."""
