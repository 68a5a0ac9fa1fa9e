"""Everything that waits. Front ends use `session.Session`."""
