"""Stand-ins for `model.generate`, context-cite's `ContextCiter` and the summarization pipeline."""
