"""The audio type, and the sound cards and files that it comes from and goes to."""
