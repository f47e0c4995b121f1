"""The methods written plainly on transformers: the tests' oracle and the benchmarks' peer.

One document at a time, with transformers' KV cache. The draft uses eager attention and the contrast uses
`guidance_scale`. Prompts are spelled out again here; only the sentence splitter is shared with the product.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from faithsum_fast.text.sentences import split_sentences

INSTRUCTION = "Summarise the document below in two or three sentences:"


@dataclass
class Decoded:
    tokens: list[int]
    margins: list[float]  # at each step, the best score minus the second best
    scores: list[float] | None = None  # per source sentence
    key_sentences: list[int] = field(default_factory=list)
    draft: "Decoded | None" = None


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def margins(scores: Sequence[Tensor]) -> list[float]:
    return [float(top[0] - top[1]) for top in (step.flatten().topk(2).values for step in scores)]


def best(scores: Sequence[float], count: int) -> list[int]:
    return sorted(range(len(scores)), key=lambda index: -scores[index])[:count]


def numbered(points: Sequence[str]) -> str:
    return "".join(f"{number}. {point}\n" for number, point in enumerate(points, 1))


def focus(points: Sequence[str]) -> str:
    return "You should pay attention to the following main points:\n" + numbered(points)


@dataclass
class Reference:
    model: Any
    tokenizer: Any
    instruction: str = INSTRUCTION
    alpha: float = 0.5
    key_sentences: int = 3
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    attention_layers: str = "all"

    def summarize(self, document: str, method: str, draft: Decoded | None = None) -> Decoded:
        """`draft` reuses an earlier `self.draft(document)`."""
        base = self.base(document)
        if method == "plain":
            return self.decode(base)
        if method == "cad":
            return self.decode(base, self.without_document())
        draft = draft or self.draft(document)
        assert draft.scores is not None
        chosen = best(draft.scores, self.key_sentences)
        spans = split_sentences(document)
        final = self.guided(document, method, [document[slice(*spans[index])] for index in chosen])
        return Decoded(final.tokens, final.margins, draft.scores, chosen, draft)

    def guided(self, document: str, method: str, points: Sequence[str]) -> Decoded:
        base = self.base(document)
        negative = {"attribution": None, "attribution-cd": base}[method]
        return self.decode(base + "\n" + focus(points), negative)

    def base(self, document: str) -> str:
        return self.instruction + "\n" + document

    def without_document(self) -> str:
        return self.instruction[:-1] + ".\nSummary:"

    def render(self, prompt: str) -> str:
        if not self.tokenizer.chat_template:
            return prompt
        turn = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, enable_thinking=False)

    def encode(self, prompt: str) -> Tensor:
        """[1, tokens]"""
        ids = self.tokenizer(self.render(prompt), add_special_tokens=False).input_ids
        return torch.tensor([ids], device=self.model.device)

    def generate(self, ids: Tensor, **more: Any) -> Any:
        settings = {
            "attention_mask": torch.ones_like(ids),
            "do_sample": False,
            "repetition_penalty": 1.0,
            "max_new_tokens": self.max_new_tokens,
            "min_new_tokens": self.min_new_tokens,
            "pad_token_id": self.tokenizer.eos_token_id,
            "return_dict_in_generate": True,
            "output_scores": True,
        }
        return self.model.generate(ids, **settings | more)

    def decode(self, prompt: str, negative: str | None = None) -> Decoded:
        ids, contrast = self.encode(prompt), {}
        if negative is not None:
            contrast = {"guidance_scale": 1 + self.alpha, "negative_prompt_ids": self.encode(negative)}
        out = self.generate(ids, **contrast)
        return Decoded(out.sequences[0, ids.shape[1] :].tolist(), margins(out.scores))

    def draft(self, document: str) -> Decoded:
        ids = self.encode(self.base(document))
        with attention_implementation(self.model, "eager"):
            out = self.generate(ids, output_attentions=True)
        length, rows = ids.shape[1], []
        # Step 0 is the prompt; it counts only if the draft has no other step.
        for step in range(1, len(out.attentions)) or [0]:
            layers = out.attentions[step][-1:] if self.attention_layers == "last" else out.attentions[step]
            # A sliding cache drops its oldest keys: pad them back as zeros.
            full = [torch.nn.functional.pad(a[0, :, -1].float(), (length + step - a.shape[-1], 0)) for a in layers]
            rows.append(torch.stack(full).mean((0, 1))[:length])
        scores = self.sentence_scores(document, torch.stack(rows))
        return Decoded(out.sequences[0, length:].tolist(), margins(out.scores), scores)

    def sentence_scores(self, document: str, attention: Tensor) -> list[float]:
        """attention is [steps, prompt tokens], already averaged over layers and heads."""
        text = self.render(self.base(document))
        start = text.index(self.instruction) + len(self.instruction) + 1
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        scores = []
        for first, last in split_sentences(document):
            inside = [index for index, (a, b) in enumerate(offsets) if a < start + last and b > start + first]
            scores.append(attention[:, inside].mean(1).max())
        return torch.stack(scores).tolist()
