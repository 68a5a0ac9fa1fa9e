"""Shares the cores among the models, and detects a model that hangs."""
