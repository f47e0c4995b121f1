"""One step of transformers' sampling loop or beam search, on the whole padded batch, as its processors expect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import generation as outputs

from faithsum_fast.engine.beams import Beams
from faithsum_fast.engine.requests import Move


class Chooser(ABC):
    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        """input_ids is [rows · beams, length]."""
        self._sequences, self._processors, self._criteria, self._config = input_ids, processors, criteria, config
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        # A finished row is still computed if anything can show it.
        self._keeps_finished = self._scores is not None or self._logits is not None
        self._rows = len(input_ids) // config.num_beams
        self._live = list(range(self._rows))

    @abstractmethod
    def _advance(self, scores: Tensor) -> tuple[list[list[Move]], list[bool]]:
        """From processed scores [rows · beams, vocabulary] to each row's moves, and whether it is unfinished."""

    @abstractmethod
    def result(self, encoder_decoder: bool) -> Any:
        """What `model.generate` returns."""

    def choose(self, scores: Tensor, logits: Tensor) -> Sequence[Sequence[Move] | None]:
        scores = scores.to(self._sequences.device)
        if len(self._live) < self._rows:
            live_scores, scores = scores, scores.new_zeros(len(self._sequences), scores.shape[1])
            scores.view(self._rows, -1)[self._live] = live_scores.view(len(self._live), -1)
        scores = self._processors(self._sequences, scores)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits.to(scores.device),)
        moves, unfinished = self._advance(scores)
        going = [any(unfinished)] * self._rows if self._keeps_finished else unfinished
        answer = [moves[row] if going[row] else None for row in self._live]
        self._live = [row for row in self._live if going[row]]
        return answer


class Sampler(Chooser):
    """Greedy decoding too."""

    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        super().__init__(input_ids, processors, criteria, config)
        self._streamer, self._pads = streamer, any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._keeps_finished |= not self._pads  # its tokens are not replaced by padding
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def _advance(self, scores: Tensor) -> tuple[list[list[Move]], list[bool]]:
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._config.do_sample else scores.argmax(-1)
        if self._pads:
            tokens = torch.where(self._unfinished, tokens, self._config._pad_token_tensor.to(tokens.device))
        self._sequences = torch.cat([self._sequences, tokens[:, None]], 1)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        self._unfinished &= ~self._criteria(self._sequences, self._scores)
        return [[(0, token)] for token in tokens.tolist()], self._unfinished.tolist()

    def result(self, encoder_decoder: bool) -> Any:
        if not self._config.return_dict_in_generate:
            return self._sequences
        kind = outputs.GenerateEncoderDecoderOutput if encoder_decoder else outputs.GenerateDecoderOnlyOutput
        return kind(sequences=self._sequences, scores=self._scores, logits=self._logits)


class BeamSearcher(Chooser):
    def __init__(self, input_ids: Tensor, processors: Any, criteria: Any, config: Any) -> None:
        super().__init__(input_ids, processors, criteria, config)
        self._prompts, self._width = input_ids[:: config.num_beams], config.num_beams
        self._ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        rules = config.length_penalty, config.early_stopping, config.max_length - input_ids.shape[1], len(self._ends)
        self._searches = [Beams(self._width, *rules) for _ in range(self._rows)]

    def _advance(self, scores: Tensor) -> tuple[list[list[Move]], list[bool]]:
        values, tokens = scores.topk(min(self._searches[0].candidates, scores.shape[1]))
        best = [list(zip(*pairs, strict=True)) for pairs in zip(values.tolist(), tokens.tolist(), strict=True)]
        ranked = [
            search.rank(best[row * self._width : (row + 1) * self._width]) for row, search in enumerate(self._searches)
        ]
        tried = self._continued([[(each.beam, each.token) for each in own] for own in ranked])
        ends = self._criteria(tried, self._scores).view(self._rows, -1).tolist()
        moves = [search.advance(own, ending) for search, own, ending in zip(self._searches, ranked, ends, strict=True)]
        self._sequences = self._continued(moves)
        return moves, [not search.done for search in self._searches]

    def _continued(self, moves: list[list[Move]]) -> Tensor:
        flat = [(row * self._width + beam, token) for row, own in enumerate(moves) for beam, token in own]
        table = torch.tensor(flat, device=self._sequences.device)
        return torch.cat([self._sequences[table[:, 0]], table[:, 1:]], 1)

    def result(self, encoder_decoder: bool) -> Any:
        config, count, device = self._config, self._config.num_return_sequences, self._prompts.device
        found = [(row, each) for row, search in enumerate(self._searches) for each in search.finished[:count]]
        length = max(len(each.tokens) for _, each in found)

        def table(rows: list[list[int]], filler: int, dtype: torch.dtype) -> Tensor:
            return torch.tensor([row + [filler] * (length - len(row)) for row in rows], dtype=dtype, device=device)

        filler = int(config._pad_token_tensor or self._ends[0]) if self._ends else -1  # as there, a pad of 0 is none
        tokens = table([list(each.tokens) for _, each in found], filler, torch.int64)
        sequences = torch.cat([self._prompts.repeat_interleave(count, 0), tokens], 1)
        if not config.return_dict_in_generate:
            return sequences
        kind = outputs.GenerateBeamEncoderDecoderOutput if encoder_decoder else outputs.GenerateBeamDecoderOnlyOutput
        totals = torch.tensor([each.score for _, each in found], dtype=torch.float32, device=device)
        paths = [[row * self._width + beam for beam in each.path] for row, each in found]
        return kind(
            sequences=sequences,
            sequences_scores=None if self._scores is None else totals,
            scores=self._scores,
            logits=self._logits,
            beam_indices=table(paths, -1, torch.int32),
        )
