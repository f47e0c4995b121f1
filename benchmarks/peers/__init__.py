"""The other programs that we time."""
