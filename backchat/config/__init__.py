"""Typed settings, and the presets, files and variables that they come from."""
