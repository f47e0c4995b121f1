"""The summarisation methods, as recipes that ask the engine for generations and scores."""
