"""The requests of OpenAI's two completion routes, with the fields that we add."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from faithsum_fast.server.config import MOST_CHOICES
from faithsum_fast.server.errors import ApiError

DEFAULT_CHAT_TOKENS = 1024
_StopString = Annotated[str, Field(min_length=1, max_length=256)]
_Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Salt = Annotated[str, Field(max_length=256, description="Shares cached prefixes only with requests of the same salt.")]
Layers = Literal["low", "high"] | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=32)]

# Parameters that we cannot honour, each with the values that ask for nothing. Clients send those unasked.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), (0,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("echo", "store", "include_obfuscation"), (False,)),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "service_tier": ("auto", "default"),
    "parallel_tool_calls": (True, False),
}
# These have no effect on an answer. The last comes back when a client repeats our own message.
_IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "name", "citations")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        """A null is as good as leaving a field out."""
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        if name := next((name for name in _IDLE if name in kept and kept.pop(name) not in _IDLE[name]), None):
            raise ApiError.unsupported(name)
        return kept


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class Source(_Strict):
    document: str
    id: str | int | None = None
    title: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """vLLM and transformers call the field `text`."""
        if isinstance(given, dict) and "document" not in given:
            return {"document" if name == "text" else name: value for name, value in given.items()}
        return given


class StreamOptions(_Strict):
    include_usage: bool = False


Messages = Annotated[list[Message], Field(min_length=1, max_length=4096)]


class Sampling(_Strict):
    model: str | None = Field(None, description="Any name gets the one model that is served.")
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0, description="Ours. The text cannot end before so many.")
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: _StopString | Annotated[list[_StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    repetition_penalty: float = Field(1, ge=0.01, le=100, description="Ours, as in transformers.")
    guidance_scale: float = Field(
        1, ge=-100, le=100, description="Ours, as in transformers. CAD's alpha is this less 1."
    )
    dola_layers: Layers | None = Field(None, description="Ours. Contrast with these early layers.")
    cache_salt: Salt | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class ChatRequest(Sampling):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    negative_prompt: str | Messages | None = Field(
        None, description="Ours, for `guidance_scale`. A text stands in for the last message; a list is a whole chat."
    )
    documents: Annotated[list[str | Source], Field(max_length=256)] = Field(
        [], description="Ours. The answer cites their sentences, and guidance contrasts with the chat without them."
    )


class CompletionRequest(Sampling):
    prompt: str | _Tokens | Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=MOST_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=20)
    negative_prompt: str | _Tokens | None = Field(None, description="Ours, for `guidance_scale`.")
