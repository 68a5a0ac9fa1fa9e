"""Translates websocket protocols to and from the agent's observations and events."""
