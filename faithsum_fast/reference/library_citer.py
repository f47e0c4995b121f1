"""The real context-cite library, set up to need no download."""

from typing import Any
from unittest.mock import patch

from faithsum_fast.text.sentences import Document


def library_citer(*args: Any, **kwargs: Any) -> Any:
    """Its ContextCiter. NLTK's trained Punkt model is replaced by our splitter, so both sides see the same sources."""
    with patch("nltk.download"):
        from context_cite import ContextCiter

    citer = ContextCiter(*args, **kwargs)
    if citer.batch_size > 1:
        citer.tokenizer.padding_side = "left"  # it refuses batches otherwise
    with patch("nltk.sent_tokenize", lambda line: Document.split(line, by_line=True).sentences):
        citer.partitioner.split_context()
    return citer
