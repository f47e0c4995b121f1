"""What every metric takes and gives. Nothing heavy is imported here, since the command line shows the defaults."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from faithsum_fast.errors import FaithsumError

PAPER_JUDGE = "gpt-4o-mini"


class Example(NamedTuple):
    document: str
    summary: str
    reference: str | None = None


@dataclass(frozen=True)
class Options:
    """The metrics' own settings, such as which model each one uses."""

    stem: bool = False
    bertscore_model: str = "microsoft/deberta-xlarge-mnli"
    bertscore_layer: int | None = None
    summac_model: str = "tals/albert-xlarge-vitaminc-mnli"
    factscore_model: str = ""  # the default depends on whether there is an endpoint
    factscore_url: str | None = None
    factcc_model: str = ""
    entities_model: str = "en_core_web_lg"
    copy_tokenizer: str = "facebook/bart-large"
    support_model: str = "facebook/bart-large-mnli"  # not the default checker, which `verified` selects with
    dtype: str | None = None
    device: str | None = None


Values = dict[str, Any]  # of one example, on the reported scale
# A scorer gives an error in place of an example that it cannot score, and raises one if it can score no more.
Scorer = Callable[[Sequence[Example]], Iterable[Values | FaithsumError]]


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
