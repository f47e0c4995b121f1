"""The real context-cite library, set up to need no download."""

from typing import Any
from unittest.mock import patch

from faithsum_fast.text.sentences import Document


def library_citer(*args: Any, **kwargs: Any) -> Any:
    """Its ContextCiter. NLTK's trained Punkt model is replaced by our splitter, so both sides see the same sources."""
    with patch("nltk.download"):
        from context_cite import ContextCiter

    citer = ContextCiter(*args, **kwargs)
    with patch("nltk.sent_tokenize", lambda line: Document.split(line).sentences):
        citer.partitioner.split_context()
    return citer
