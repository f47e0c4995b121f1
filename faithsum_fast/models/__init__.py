"""Forward passes on packed tokens. This is the only layer that knows transformers' modules."""
