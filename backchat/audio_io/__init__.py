"""The `Audio` type, and audio input and output through sound cards and files."""
