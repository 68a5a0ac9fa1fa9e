"""The plain data that goes into the core and comes out of it."""
