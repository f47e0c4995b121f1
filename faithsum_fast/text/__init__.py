"""Sentences, prompt strings and their tokens."""
