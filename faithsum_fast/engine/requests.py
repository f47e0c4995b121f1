"""What a method can ask of the engine, and what it gets back."""

import time
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from faithsum_fast.errors import FaithsumError
from faithsum_fast.ops.attention_plan import Pooling


@dataclass(frozen=True)
class Rule:
    """How a step's logits become scores."""

    alpha: float = 0.0  # the weight of the contrast with the negative prompt
    adaptive: bool = False  # AdaCAD: alpha is only the floor under each step's Jensen-Shannon divergence
    dola_layers: tuple[int, ...] = ()  # contrast with the most different of these early layers instead
    penalty: float = 1.0
    # The paper contrasts logits and penalises generated tokens; transformers contrasts log-probabilities
    # and penalises the prompt too. Without a penalty they pick the same token.
    convention: Literal["paper", "transformers"] = "paper"
    log_probabilities: bool = False  # in place of logits, before the penalty, as beam search has it
    temperature: float = 0.0  # above 0 it samples from the softmax of the scores over this; at 0 it takes the best
    top_p: float = 1.0  # it samples from the fewest tokens that have this much of that probability
    alternatives: int = 0  # of the likeliest tokens, that are listed with each log-probability


@dataclass(frozen=True)
class Generate:
    """Decoding of one sequence, or of a contrasted pair that receives the same tokens.

    `stop` is given the tokens so far, in the stepping thread, after each from number `min_new_tokens` on that is no
    end token. True ends the text there. A request that starts again calls it again from the start. `watch` is
    given all that is written, after each step that does not end the text.
    """

    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    end_tokens: Collection[int] = ()
    negative: Sequence[int] | None = None
    negative_origin: int = 0  # the position of the negative prompt's first token
    rule: Rule = Rule()
    pooling: Pooling | None = None
    pin_prompt: bool = False  # hold the prompt in the cache for the recipe's later requests
    reserve_tokens: int = 0  # the most that those add; if they cannot fit, this one is refused before any work
    # These two need a Search or a Lockstep.
    source: Sequence[int] | None = None  # for an encoder; `prompt` is then the start token, and `pooling` reads this
    beams: int = 1  # more take no negative prompt
    written: int = 0  # of the prompt's last tokens, those that an earlier request wrote; they are penalised too
    draft_hint: Sequence[int] = ()  # tokens that the result may resemble; they are only a source of guesses
    logprobs: bool = False
    # A Search or a Lockstep can neither sample nor take a `stop`, and calls no `watch`.
    stop: Callable[[Sequence[int]], bool] | None = None
    watch: Callable[["Generation"], None] | None = None
    seed: int = 0  # with a token's index, `written` counted, it fixes that token's random draw


@dataclass(frozen=True)
class Search:
    """Beam search with transformers' rules. Its result is the best Generation."""

    generate: Generate
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    forced_first: Sequence[int] = ()
    forced_last: Sequence[int] = ()  # at the limit of new tokens


Move = tuple[int, int]  # a beam to continue, and its next token


class Generation(NamedTuple):
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    mass: Tensor | None  # [tokens, sentences]; row t is the query that predicted token t
    gates: list[float] | None = None  # PROM's, for each token
    logprobs: list[float] | None = None  # each token's log-softmax of the scores, before temperature and top-p
    alternatives: np.ndarray | None = None  # [tokens, alternatives, 2]: an id and its log-probability, best first
    cached: int = 0  # tokens of the prompt whose keys it found in the cache


class Exchange:
    """Carries each step's scores to the thread that chooses the tokens, and its answers back.

    A question has a `Picked` for each beam of each live row. Its answer has, for each of those rows, a Move for every
    beam, or None to end the row.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._asked, self.asked_at = wake, 0, 0.0
        self.question: Sequence[Any] = ()
        self.answers: list[Sequence[Sequence[Move] | None]] = []

    @property
    def open(self) -> bool:
        return self._asked > len(self.answers)

    def answer(self, turn: int, question: Sequence[Any]) -> Sequence[Sequence[Move] | None] | None:
        """The answer for this turn. If there is none yet, the caller is asked, once."""
        if turn == self._asked:
            self.question, self.asked_at, self._asked = question, time.monotonic(), turn + 1
            self._wake()
        return self.answers[turn] if turn < len(self.answers) else None


@dataclass(frozen=True)
class Lockstep:
    """Rows that advance together while the caller picks their tokens. Its result is None."""

    rows: Sequence[Generate]
    exchange: Exchange


@dataclass(frozen=True)
class Score:
    """Reads a given continuation, for its log-odds or, with `pooling`, for its attention."""

    prompt: Sequence[int]
    continuation: Sequence[int]
    pooling: Pooling | None = None
    # Ranges of the prompt that tokens from `masked_from` on cannot see. Earlier tokens are encoded as usual.
    masked_ranges: Sequence[tuple[int, int]] = ()
    masked_from: int | None = None
    pin_prompt: bool = False
    source: Sequence[int] | None = None  # as in Generate
    by_head: bool = False  # the mass is then [continuation, layers, heads, sentences], with no weights


@dataclass(frozen=True)
class Call:
    """Work for another model. Recipes that wait for the same function share one call of it, with all their items."""

    function: Callable[[Sequence[Any]], Sequence[Any]]  # gives a result for each item
    items: Sequence[Any]


@dataclass(frozen=True)
class Fork:
    """Some recipes, which run as documents of their own. Its result lists theirs, unless one raises."""

    recipes: Sequence["Recipe[Any]"]


Request = Generate | Search | Lockstep | Score | Call | Fork

Result = TypeVar("Result")
# A recipe yields a list of requests and is sent their results: a Generation for Generate and Search; for
# Score, the mass [continuation, sentences] or the log-odds [continuation]; for Call, its items' results.
# A request that cannot run is raised in it.
Recipe = Generator[Sequence[Request], list[Any], Result]


class NotFiniteError(FaithsumError):
    def __str__(self) -> str:
        return "the model's output is not finite, as when float16 overflows: try `--dtype` bfloat16 or float32"


class Finished(NamedTuple):
    value: Any


def advance(recipe: Recipe[Any], answer: list[Any] | Exception | None) -> Sequence[Request] | Finished:
    """Starts a recipe (None), sends it its results, or raises an error in it. Returns its next requests."""
    try:
        return recipe.throw(answer) if isinstance(answer, Exception) else recipe.send(answer)  # type: ignore[arg-type]
    except StopIteration as stop:
        return Finished(stop.value)


def started(recipe: Recipe[Result]) -> Recipe[Result]:
    """Runs the recipe up to its first requests in this thread. Returns the rest of it, for the engine."""

    def rest(asked: Sequence[Request] | Finished) -> Recipe[Result]:
        while not isinstance(asked, Finished):
            try:
                answer: Any = yield asked
            except Exception as error:
                answer = error
            asked = advance(recipe, answer)
        return asked.value

    return rest(advance(recipe, None))


def single(request: Request) -> Recipe[Any]:
    return (yield [request])[0]
