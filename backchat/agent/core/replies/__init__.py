"""The state of a reply: its text in time, its playback and its calls."""
