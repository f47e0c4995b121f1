"""Each method, written plainly on transformers.

One document at a time, with transformers' KV cache. The draft uses eager attention and the contrast uses
`guidance_scale`. Prompts are spelled out again here; only the sentence splitter and the parser of
listed sentences are shared with the product.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from faithsum_fast.attribution.generative import parse
from faithsum_fast.reference.formulas import adacad, contrast_logits, dola, lasso_scores
from faithsum_fast.text.sentences import split_sentences

# The options with which `summarize` does what the reference does, and no more.
SAME_WORK: dict[str, Any] = {"attribution": "attention", "citations": False}
SAME_PROMPTS = SAME_WORK | {"style": "brief"}  # for a model that reads a prompt


@dataclass
class Decoded:
    tokens: list[int]
    margins: list[float]  # at each step, the best score minus the second best
    scores: list[float] | None = None  # per source sentence
    key_sentences: list[int] = field(default_factory=list)
    points: list[str] = field(default_factory=list)  # the key sentences' text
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


def pieces(document: str) -> list[tuple[str, str]]:
    """Each sentence with the gap before it."""
    spans = split_sentences(document)
    ends = [0, *(end for _, end in spans)]
    return [(document[last:start], document[start:end]) for last, (start, end) in zip(ends, spans, strict=False)]


def numbered(points: Sequence[str]) -> str:
    return "".join(f"{number}. {point}\n" for number, point in enumerate(points, 1))


def focus(points: Sequence[str]) -> str:
    return "You should pay attention to the following main points:\n" + numbered(points)


@dataclass
class Reference:
    model: Any
    tokenizer: Any
    length: str = " in two or three sentences"
    alpha: float = 0.5
    alpha_floor: float = 0.3
    dola_layers: str | Sequence[int] = "low"
    repetition_penalty: float = 1.0
    key_sentences: int = 3
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    attention_layers: str = "all"

    @property
    def instruction(self) -> str:
        return f"Summarise the document below{self.length}:"

    @property
    def points_instruction(self) -> str:
        return f"Summarise the following points{self.length or ' by sentences'}:"

    def summarize(self, document: str, method: str, source: str = "attention", draft: Decoded | None = None) -> Decoded:
        """`draft` reuses an earlier `self.draft(document, source)`."""
        base = self.base(document)
        if method == "plain":
            return self.decode(base)
        if method == "cad":
            return self.decode(base, self.without_document())
        if method == "adacad":
            return self.loop([base, self.without_document()], lambda outs: adacad(outs, self.alpha_floor))
        if method == "dola":
            return self.loop([base], lambda outs: dola(self.model, outs[0], self.dola_layers), penalise_prompt=True)
        draft = draft or self.draft(document, source)
        final = self.guided(document, method, draft.points) if draft.points else self.decode(base)
        return Decoded(final.tokens, final.margins, draft.scores, draft.key_sentences, draft.points, draft)

    def guided(self, document: str, method: str, points: Sequence[str]) -> Decoded:
        base = self.base(document)
        if method == "attribution-prefix":
            return self.decode(focus(points) + "\n" + base)
        if method == "attribution-only":
            return self.decode(self.points_instruction + "\n" + numbered(points))
        if method == "attribution-cd-mask":
            parts = [gap + ("[MASK]" if sentence in points else sentence) for gap, sentence in pieces(document)]
            return self.decode(base, self.base("".join(parts)))
        return self.decode(base + "\n" + focus(points), {"attribution": None, "attribution-cd": base}[method])

    def base(self, document: str) -> str:
        return self.instruction + "\n" + document

    def without_document(self) -> str:
        return self.instruction[:-1] + ".\nSummary:"

    def render(self, prompt: str) -> str:
        if not self.tokenizer.chat_template:
            return prompt
        turn = [{"role": "user", "content": prompt}]
        text = self.tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return text + "\n</think>\n\n" * text.rstrip().endswith("<think>")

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
        if self.repetition_penalty != 1:  # the paper's penalty is not the one that `generate` has
            prompts = [prompt] if negative is None else [prompt, negative]
            return self.loop(prompts, lambda outs: contrast_logits(outs, self.alpha))
        ids, contrast = self.encode(prompt), {}
        if negative is not None:
            contrast = {"guidance_scale": 1 + self.alpha, "negative_prompt_ids": self.encode(negative)}
        out = self.generate(ids, **contrast)
        return Decoded(out.sequences[0, ids.shape[1] :].tolist(), margins(out.scores))

    @torch.no_grad()
    def loop(
        self, prompts: Sequence[str], score: Callable[[list[Any]], Tensor], penalise_prompt: bool = False
    ) -> Decoded:
        """Greedy decoding for what `generate` lacks. `score` turns each prompt's model output into [vocabulary]."""
        inputs = [self.encode(prompt) for prompt in prompts]
        caches = [DynamicCache(config=self.model.config) for _ in prompts]
        seen = inputs[0][0].tolist() if penalise_prompt else []
        ends = torch.tensor(self.model.generation_config.eos_token_id).flatten().tolist()
        tokens: list[int] = []
        steps = []
        while len(tokens) < self.max_new_tokens and not (tokens and tokens[-1] in ends):
            settings = {"use_cache": True, "output_hidden_states": True, "logits_to_keep": 1}
            z = score([self.model(x, past_key_values=c, **settings) for x, c in zip(inputs, caches, strict=True)])
            for token in {*seen, *tokens}:
                z[token] = z[token] * self.repetition_penalty if z[token] < 0 else z[token] / self.repetition_penalty
            if len(tokens) < self.min_new_tokens:
                z[ends] = -torch.inf
            steps.append(z)
            tokens.append(int(z.argmax()))
            inputs = [torch.tensor([tokens[-1:]], device=z.device)] * len(prompts)
        return Decoded(tokens, margins(steps))

    def draft(self, document: str, source: str = "attention") -> Decoded:
        """The first pass, with the sentences that it picks."""
        if source == "generative":
            return self.extract(document)
        draft = self.attention_draft(document) if source == "attention" else self.ablation_draft(document, source)
        assert draft.scores is not None
        draft.key_sentences = best(draft.scores, self.key_sentences)
        draft.points = [pieces(document)[index][1] for index in draft.key_sentences]
        return draft

    def extract(self, document: str) -> Decoded:
        ids = self.encode(
            f"Extract a list of {self.key_sentences} sentences from the input document and then generate a summary"
            f"{self.length} only based on the extracted facts: {document}\n\nHere is the output format.\n"
            "Key Sentences:\n1. sentence1, 2. sentence2, ...\nSummary:\n[summary]\n"
        )
        room = self.model.config.max_position_embeddings - ids.shape[1]
        out = self.generate(ids, max_new_tokens=min(1024, room), min_new_tokens=0)
        tokens = out.sequences[0, ids.shape[1] :].tolist()
        points, _ = parse(self.tokenizer.decode(tokens, skip_special_tokens=True), self.key_sentences)
        return Decoded(tokens, margins(out.scores), points=points)

    def ablation_draft(self, document: str, source: str) -> Decoded:
        ids = self.encode(self.base(document))
        out = self.generate(ids)
        tokens = out.sequences[0, ids.shape[1] :].tolist()
        reply = self.tokenizer.decode(out.sequences[0])[len(self.tokenizer.decode(ids[0])) :]  # keeps its first space
        text = self.render(self.base(document)) + reply
        response = self.tokenizer(text, add_special_tokens=False).input_ids[ids.shape[1] :]
        masks, log_odds = self.ablate(document, response, source)
        return Decoded(tokens, margins(out.scores), lasso_scores(masks, log_odds))

    @torch.no_grad()
    def ablate(self, document: str, response: list[int], source: str) -> tuple[np.ndarray, Tensor]:
        """The masks [64, sentences] and the response's log-odds under each, [64, tokens]."""
        parts, ranges = pieces(document), self.sentence_tokens(document)
        masks = np.array([np.random.RandomState(seed).random_sample(len(parts)) >= 0.5 for seed in range(64)])
        answer = torch.tensor([response], device=self.model.device)
        whole, end = torch.cat([self.encode(self.base(document)), answer], 1), ranges[-1][-1] + 1
        end = min(end, whole.shape[1] - len(response) - 1)
        prefilled = DynamicCache()
        if source == "contextcite-cached":
            self.model(whole[:, :end], past_key_values=prefilled, use_cache=True, logits_to_keep=1)
        rows = []
        for mask in masks:
            if source == "contextcite":
                kept = [part for part, keep in zip(parts, mask, strict=True) if keep]
                context = "".join(gap * bool(n) + sentence for n, (gap, sentence) in enumerate(kept))
                logits = self.model(
                    torch.cat([self.encode(self.base(context)), answer], 1), logits_to_keep=len(response) + 1
                ).logits
            else:
                visible = torch.ones_like(whole)
                for index in np.flatnonzero(~mask):
                    visible[
                        0, ranges[index - 1][-1] + 1 if index else ranges[0][0] : min(end, ranges[index][-1] + 1)
                    ] = 0
                logits = self.model(whole[:, end:], attention_mask=visible, past_key_values=deepcopy(prefilled)).logits
            z = logits[0, -len(response) - 1 : -1].float()
            rows.append(z.gather(1, answer.T)[:, 0] - z.scatter(1, answer.T, -torch.inf).logsumexp(1))
        return masks, torch.stack(rows).cpu()

    def attention_draft(self, document: str) -> Decoded:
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
        return torch.stack([attention[:, inside].mean(1).max() for inside in self.sentence_tokens(document)]).tolist()

    def sentence_tokens(self, document: str) -> list[list[int]]:
        """The positions in the draft's prompt of each sentence's tokens."""
        text = self.render(self.base(document))
        start = text.index(self.instruction) + len(self.instruction) + 1
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        return [
            [index for index, (a, b) in enumerate(offsets) if a < start + last and b > start + first]
            for first, last in split_sentences(document)
        ]
