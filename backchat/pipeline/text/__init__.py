"""From an LLM's text to clauses that a voice can say."""
