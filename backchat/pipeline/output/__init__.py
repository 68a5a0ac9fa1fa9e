"""Plays speech, and reports how much of it was heard."""
