"""Ways to score a document's sentences for a summary."""
