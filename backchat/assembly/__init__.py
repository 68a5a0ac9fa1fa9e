"""Builds engines from settings: the only layer that knows both the engines and the agent."""
