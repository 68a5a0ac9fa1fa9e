"""Turns an LLM's text into clauses that a voice can say."""
