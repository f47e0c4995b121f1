"""What the operator chooses: the model, who may call, and the limits. docs/server.md states each of these."""

from dataclasses import dataclass

MOST_NESTING = 32  # of lists and objects in a JSON body
MOST_VALUES = 1_000_000  # in a JSON body, since each takes far more memory parsed than written
MOST_CHOICES = 16  # texts or beams for one request
MOST_LOGPROBS = 120_000  # in one answer, alternatives counted
MOST_FIELDS = 256  # of a row and its options
MOST_FILES = 64
BODIES_AT_ONCE = 2  # the bodies in hand may together be so many times the largest
BYTES_A_BODY_BYTE = 8  # of memory: the body, its text, its sentences and the answer that repeats them
STALL_SECONDS = 60  # for a client to send its body, or to take the next piece of the answer
BACKGROUND_TOKENS = 4096  # a request that reads more gives way to the others


@dataclass(frozen=True)
class ModelChoice:
    model: str
    dtype: str | None = None
    device: str | None = None
    revision: str | None = None
    quantize: str | None = None
    draft_model: str | None = None
    memory: str | None = None
    batch_size: int | None = None
    heads: str | None = None
    check: bool = False
    checker: str | None = None


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: tuple[str, ...] = ()  # names that it answers to, besides localhost and addresses


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 * 2**20
    input_tokens: int = 500_000
    new_tokens: int = 2048
    requests: int = 128  # running or waiting
