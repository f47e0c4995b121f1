import pytest

from faithsum_fast import FaithsumError
from faithsum_fast.results.columns import field_of, take_columns


def test_key_sentences_and_scores_are_read_only_when_named():
    row = {"Question": "Why?", "key_sentences": [1], "scores": [0.5], "oracle": [2]}
    assert [field_of(row, role) for role in ("question", "key_sentences", "scores")] == ["Why?", None, None]
    columns = take_columns({"key_sentences_column": "oracle", "scores_column": "scores", "question_column": None})
    assert [field_of(row, role, columns) for role in ("question", "key_sentences", "scores")] == ["Why?", [2], [0.5]]
    with pytest.raises(FaithsumError, match="name one with --key-sentences-column"):
        field_of({"Oracle": [1], "ORACLE": [2]}, "key_sentences", columns)
