"""`faithsum serve`: the engine behind OpenAI's API, with routes of our own for summaries and citations."""
