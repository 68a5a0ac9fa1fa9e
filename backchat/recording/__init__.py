"""Writes, reads, replays, reruns and reports a conversation."""
