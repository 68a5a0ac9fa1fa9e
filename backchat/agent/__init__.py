"""Conversation logic: a pure core that decides, and the tasks that carry its decisions out."""
