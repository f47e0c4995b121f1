"""How callers reach an engine: the one for a user's model, and results in the order of an input."""
