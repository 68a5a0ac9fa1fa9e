"""Moshi and its codec Mimi, on the `moshi` package."""
