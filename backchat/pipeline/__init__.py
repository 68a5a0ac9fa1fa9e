"""The streaming pipeline: stages, the bounded channels between them, scheduling and playback."""
