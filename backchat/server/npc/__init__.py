"""`/v1/npc`, the protocol for game characters."""
