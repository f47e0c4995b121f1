"""`attribution-cd` as fast as plain transformers allows: padded batches, SDPA prefill, eager attention only to decode.

The contrast's two sequences share one batch, and logits are computed only at the last position.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache

from faithsum_fast.reference.methods import Decoded, Reference, attention_implementation, best, focus
from faithsum_fast.text.sentences import split_sentences


@dataclass
class TunedReference(Reference):
    batch_size: int = 8

    def summarize_all(self, documents: Sequence[str]) -> list[Decoded]:
        order = sorted(range(len(documents)), key=lambda index: len(documents[index]))  # less padding
        results: dict[int, Decoded] = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            results.update(zip(batch, self._summarize_batch([documents[index] for index in batch]), strict=True))
        return [results[index] for index in range(len(documents))]

    def _summarize_batch(self, documents: Sequence[str]) -> list[Decoded]:
        bases = [self.base(document) for document in documents]
        drafts, attention = self._decode_batch(bases, contrast=False)
        guided, scored = [], []
        for row, (document, base, draft) in enumerate(zip(documents, bases, drafts, strict=True)):
            steps = attention[1 : len(draft)] or attention[:1]
            length = self.encode(base).shape[1]
            scores = self.sentence_scores(document, torch.stack([step[row, -length:] for step in steps]))
            chosen, spans = best(scores, self.key_sentences), split_sentences(document)
            guided.append(base + "\n" + focus([document[slice(*spans[index])] for index in chosen]))
            scored.append((scores, chosen))
        finals, _ = self._decode_batch(guided + bases, contrast=True)
        return [Decoded(tokens, [], *rest) for tokens, rest in zip(finals, scored, strict=True)]

    @torch.inference_mode()
    def _decode_batch(self, prompts: Sequence[str], contrast: bool) -> tuple[list[list[int]], list[Tensor]]:
        """With `contrast`, the second half of the prompts are the negatives of the first.

        Without, also returns each step's mean attention on the prompts, [batch, padded length].
        """
        rows = [self.encode(prompt)[0] for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left")
        positions, cache, length = (mask.cumsum(1) - 1).clamp(min=0), DynamicCache(), ids.shape[1]
        ends = torch.tensor(self.model.generation_config.eos_token_id, device=ids.device).flatten()
        picked: list[Tensor] = []
        attention: list[Tensor] = []
        with attention_implementation(self.model, "sdpa"):
            prefill = {"attention_mask": mask[:, :-1], "position_ids": positions[:, :-1], "past_key_values": cache}
            self.model(ids[:, :-1], **prefill, logits_to_keep=1)
        ids, positions = ids[:, -1:], positions[:, -1:]
        with attention_implementation(self.model, "sdpa" if contrast else "eager"):
            for step in range(self.max_new_tokens):
                inputs = {"attention_mask": mask, "position_ids": positions + step, "past_key_values": cache}
                out = self.model(ids, **inputs, output_attentions=not contrast)
                scores = out.logits[:, -1].float()
                if contrast:
                    positive, negative = scores.chunk(2)
                    scores = (1 + self.alpha) * positive - self.alpha * negative
                else:
                    attention.append(torch.stack(out.attentions)[..., -1, :length].float().mean((0, 2)))
                if step < self.min_new_tokens:
                    scores[:, ends] = -torch.inf
                picked.append(scores.argmax(-1))
                if torch.isin(torch.stack(picked), ends).any(0).all():
                    break
                ids = picked[-1].repeat(2 if contrast else 1)[:, None]
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        tokens = torch.stack(picked, 1)
        is_end = torch.isin(tokens, ends)
        lengths = (is_end.cumsum(1) - is_end.long() == 0).sum(1).tolist()
        return [row[:count] for row, count in zip(tokens.tolist(), lengths, strict=True)], attention
