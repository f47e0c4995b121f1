"""The peers that `--peer` names, and the choice of the fastest among them."""

import tempfile
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.articles import spread_of
from benchmarks.harness.probe import Choices, Probe, Settings, described, first_of
from benchmarks.harness.processes import Finished, run_process
from benchmarks.peers.base import ALONE, BATCH, COMMAND, Peer, Prompt
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.peers.openvino import OpenVino

ENGINES: dict[str, type[Peer]] = {"llama.cpp": LlamaCpp, "openvino": OpenVino}
PEER_SIDES = {bits: f"{bits}-bit peer" for bits in ("16", "8", "4")}


class Candidate(NamedTuple):
    side: str
    engine: type[Peer]
    model: Path
    given: Choices  # these replace the engine's own choices

    @classmethod
    def parse(cls, text: str) -> "Candidate":
        """An argument type."""
        bits, name, path, *settings = [*text.split(":"), "", ""][: max(3, text.count(":") + 1)]
        if bits not in PEER_SIDES or name not in ENGINES or not path:
            form = f"{'|'.join(PEER_SIDES)}:{'|'.join(ENGINES)}:PATH[:SETTING=VALUE...]"
            raise ArgumentTypeError(f"expected {form}, not {text!r}")
        if not Path(path).exists():
            raise ArgumentTypeError(f"there is no {path}")
        given = {key: values.split(",") for key, _, values in (each.partition("=") for each in settings)}
        known = dict.fromkeys(key for choices in ENGINES[name].CHOICES.values() for key in choices)
        if wrong := [key for key, values in given.items() if key not in known or not all(values)]:
            raise ArgumentTypeError(f"{wrong[0]!r} has no value, or is not a setting of {name}: {', '.join(known)}")
        return cls(PEER_SIDES[bits], ENGINES[name], Path(path).absolute(), given)

    @property
    def name(self) -> str:
        return f"{self.engine.NAME}, {self.model.name}"

    def __str__(self) -> str:
        return described(f"{self.side}: {self.name}", {key: " or ".join(each) for key, each in self.given.items()})

    def choices(self, work: str) -> Choices:
        return {key: self.given.get(key, values) for key, values in self.engine.CHOICES[work].items()}


def whole_command(peer: Peer, prompt: Prompt, new_tokens: int) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        return run_process(peer.command(prompt, new_tokens, Path(folder)))


class Peers:
    """Chooses the fastest candidate for each side and kind of work. It holds no peer, since one may hold a model."""

    def __init__(
        self, candidates: Sequence[Candidate], options: Mapping[str, Any], probe: Probe, prompts: Sequence[Prompt]
    ) -> None:
        self._candidates, self._options, self._probe, self._prompts = candidates, options, probe, prompts

    def fastest(self, side: str, work: str) -> Peer:
        candidates = [each for each in self._candidates if each.side == side]
        choices = candidates[0].choices(BATCH if work == BATCH else ALONE)
        if len(candidates) == 1 and all(len(values) == 1 for values in choices.values()):
            return candidates[0].engine(candidates[0].model, first_of(choices), self._options)
        (_, settings), best = min(((self._best(each, work), each) for each in candidates), key=lambda each: each[0][0])
        return best.engine(best.model, settings, self._options)

    def _best(self, candidate: Candidate, work: str) -> tuple[float, Settings]:
        new_tokens = self._options["new_tokens"]
        count = self._options["probe_articles"] if work == BATCH else 1
        by_text = {prompt.text: prompt for prompt in self._prompts}
        prompts = [by_text[text] for text in spread_of(list(by_text), count)]

        def run(settings: Settings) -> dict[str, float]:
            peer = candidate.engine(candidate.model, settings, self._options)
            if work == COMMAND:
                warm_files(candidate.model)
                return {"seconds": whole_command(peer, prompts[0], new_tokens).seconds}
            timing = peer.try_many(prompts, new_tokens) if work == BATCH else peer.alone(prompts[0], new_tokens)
            first = {} if timing.first_token_seconds is None else {"first_token_seconds": timing.first_token_seconds}
            return {"seconds": timing.seconds, **first}

        if work == COMMAND:  # the settings are those for one article, but an engine that loads faster may now win
            choices: Choices = {key: [value] for key, value in self._best(candidate, ALONE)[1].items()}
        else:
            choices = candidate.choices(work)
        return self._probe.fastest(work, candidate.name, choices, run)


def warm_files(model: Path) -> None:
    """Reads a model's files, so that a command finds them in the system's memory."""
    for path in filter(Path.is_file, [model, *model.rglob("*")]):
        with path.open("rb") as file:
            while file.read(2**24):
                pass
