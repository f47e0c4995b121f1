"""A tokenizer that transformers built once, and that runs from then on without importing transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from tokenizers import Tokenizer

# It has the spaces that transformers' optional clean-up removes, and characters that a template might escape.
_PROBE = " It 's a <b>\"test\"</b> , is n't it ?\nÇa va . "


class StoredTokenizer:
    """Owns a finished `tokenizers` pipeline, with no padding or truncation, and the chat template.

    It has the part of a transformers tokenizer's interface that ChatEncoder and the methods use.
    """

    def __init__(self, backend: str, chat_template: str | None, special_tokens: Mapping[str, str]) -> None:
        self.backend_tokenizer = Tokenizer.from_str(backend)
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()
        self.chat_template, self._special_tokens = chat_template, special_tokens
        self.bos_token_id, self.eos_token_id = (
            self.backend_tokenizer.token_to_id(special_tokens[name]) if name in special_tokens else None
            for name in ("bos_token", "eos_token")
        )

    @classmethod
    def fields_of(cls, tokenizer: Any) -> dict[str, Any] | None:
        """The arguments that reproduce a transformers tokenizer, or None if it does work of its own in Python."""
        from transformers import PreTrainedTokenizerFast

        methods = ("decode", "_decode", "apply_chat_template")
        if any(getattr(type(tokenizer), name) is not getattr(PreTrainedTokenizerFast, name) for name in methods):
            return None
        fields = {
            "backend": tokenizer.backend_tokenizer.to_str(),
            "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
            "special_tokens": tokenizer.special_tokens_map,
        }
        stored = cls(**fields)
        ids = stored.backend_tokenizer.encode(_PROBE).ids

        def behaviour(each: Any) -> tuple[Any, ...]:
            chat = [{"role": "user", "content": _PROBE}]
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            prompt = each.apply_chat_template(chat, **options) if each.chat_template else None
            return prompt, each.decode(ids), each.bos_token_id, each.eos_token_id

        try:
            return fields if behaviour(tokenizer) == behaviour(stored) else None
        except (TemplateError, TypeError):  # the template needs something that only transformers provides
            return None

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def apply_chat_template(self, messages: Sequence[Mapping[str, str]], tokenize: bool, **variables: Any) -> str:
        if tokenize:
            raise NotImplementedError("a stored tokenizer renders a chat as text only")
        given = {"tools": None, "documents": None, "add_generation_prompt": False, **self._special_tokens, **variables}
        return _compiled(given.pop("chat_template", self.chat_template)).render(messages=messages, **given)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Hides names with an underscore, by which a template could pass its own object off as one of Python's."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(8)
def _compiled(template: str) -> Template:
    """With the settings and functions that chat templates are written for. They come from the hub, so in a sandbox."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(
        raise_exception=_raise,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_Namespace,
        dict=lambda *pairs, **named: dict(*pairs, **named),  # the class's own methods would get round the sandbox
    )
    return sandbox.from_string(template)
