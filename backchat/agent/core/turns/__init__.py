"""Voice activity, endpointing and barge-in, for one microphone."""
