"""Continuous batching: who runs in a step, and who waits. It needs no model."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from itertools import chain

from faithsum_fast.engine.batch import BatchBuilder, StepOutput
from faithsum_fast.engine.config import EngineConfig
from faithsum_fast.engine.decoding import Decoding
from faithsum_fast.engine.oom import is_out_of_memory
from faithsum_fast.engine.requests import NotFiniteError
from faithsum_fast.engine.states import LockstepState, RequestState
from faithsum_fast.kvcache.radix import Lease, RadixCache

YIELDING_TOKENS = 16  # of a background call's prefill, in a step that other calls wait for
# A call that arrives waits for the step in progress, so a step of background work alone is sized to take this long.
BACKGROUND_SECONDS = 1
LEAST_BACKGROUND_TOKENS = 64  # with fewer, most of its time would go on reading the weights


class Scheduler:
    """Owns the radix cache, the decoding state and the requests. Each gets all its slots when it is admitted.

    A request waits, then runs its prefill or its scoring, and if it generates it then decodes.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config, self.cache, self.decoding = config, RadixCache(config.kept_slots), Decoding()
        # Each is a pair of queues, indexed by `Quota.background`.
        self._continuing = deque[RequestState](), deque[RequestState]()  # of recipes under way, which free memory
        self._new = deque[RequestState](), deque[RequestState]()
        self._running: dict[RequestState, None] = {}  # in order of admission
        self._decoding: dict[RequestState, None] = {}
        self._in_step: list[RequestState] = []  # those that read the output themselves
        self.asking: list[LockstepState] = []  # those that wait for their callers
        self._pins: dict[Hashable, list[Lease]] = {}  # of each owner that has had a request admitted, oldest first
        self._finished: list[RequestState] = []
        self._background_room, self._background_taken = LEAST_BACKGROUND_TOKENS, 0

    @property
    def active(self) -> int:
        return len(self._running) + len(self._decoding)

    @property
    def rows(self) -> int:
        """That are ready for a step, without guesses."""
        starting = sum(len(each.sequences) for each in self._running)
        return self.decoding.state.sequences + starting + _backlog(self._running)

    @property
    def waiting_tokens(self) -> int:
        return sum(len(sequence.tokens) for request in self._new[False] for sequence in request.sequences)

    def has_admitted(self, owner: Hashable) -> bool:
        return owner in self._pins

    def add(self, request: RequestState) -> None:
        (self._continuing if request.owner in self._pins else self._new)[request.quota.background].append(request)

    def remove(self, request: RequestState) -> None:
        """Frees a request's slots, wherever it is. Others that share its prefix compute what it had left to do."""
        for queue in (*self._continuing, *self._new):
            if not request.done and request in queue:
                queue.remove(request)
        if request not in self._running and request not in self._decoding:
            return
        del (self._running if request in self._running else self._decoding)[request]
        for group in request.groups:
            self.decoding.remove(group)
        for sequence in request.sequences:
            if sequence.pinned:
                self.cache.release_private(sequence.lease)
                self._pins[request.owner].append(sequence.lease)
            else:
                self.cache.release(sequence.lease)

    def forget(self, owner: Hashable) -> None:
        """Releases the prompts that an ended recipe had pinned."""
        for lease in self._pins.pop(owner, ()):
            self.cache.release(lease)

    def admit(self, background: bool = False) -> bool:
        """Admits waiting requests, up to just over a step's prefill. True if there is room for more than those."""
        if background and (self._continuing[False] or self._new[False]):
            return False
        backlog = _backlog(each for each in self._running if each.quota.background == background)
        while backlog <= self.config.step_tokens and (queue := self._continuing[background] or self._new[background]):
            if self._attach(request := queue[0]):
                self._running[queue.popleft()] = None
                backlog += _backlog([request])
            elif self.active:
                return False
            elif pins := next((own for own in reversed(self._pins.values()) if own), None):
                self.cache.release(pins.pop())  # every recipe waits for room, so the newest gives up its prompt
            else:
                queue.popleft().finish(request.quota.refusal(sum(each.length for each in request.sequences)))
                self._finished.append(request)
        return backlog <= self.config.step_tokens

    def schedule(self) -> BatchBuilder:
        """A row for every decoding sequence and its guesses, and as much scoring and prefill as there is room for."""
        rows, self._in_step = self.rows, []
        batch = BatchBuilder(self.config.step_tokens - self.decoding.state.sequences)
        if alone := all(each.quota.background for each in chain(self._running, self._decoding)):
            batch.room = min(batch.room, self._background_room)
        room = batch.room
        for request in sorted(self._running, key=lambda each: each.quota.background):
            if request.quota.background and not alone:
                batch.room = min(batch.room, YIELDING_TOKENS)
            if not all(map(batch.add_prefill, request.sequences)):
                break
            request.join(batch, self.decoding)
            if request.groups:
                self._decoding[request] = self._running.pop(request)
                batch.room -= sum(len(group.writers) for group in request.groups)
            else:
                self._in_step.append(request)
        self._in_step += self.decoding.read(batch, self.config.speculation(rows))
        self._background_taken = room - batch.room if alone else 0
        return batch

    def pace(self, seconds: float) -> None:
        """Sizes the next step of background work from how long the last batch took."""
        if self._background_taken:
            fitting = self._background_taken * BACKGROUND_SECONDS / seconds
            self._background_room = max(LEAST_BACKGROUND_TOKENS, int(fitting))

    def record(self, output: StepOutput) -> None:
        """Hands each request its share of the output of the last batch."""
        for request in self._in_step:
            if request in self._running or request in self._decoding:  # it may have been removed since
                self._update(request, request.record, output, self.decoding)
        self._in_step = []
        self.record_inside(output)

    def defer(self, batch: BatchBuilder) -> bool:
        """Whether the next batch may be scheduled before this one's output goes to `record_inside`.

        It may not if Python chooses from that output, or if the next one should guess from it.
        """
        if batch.inside is None or self._in_step or not self._decoding:
            return False
        return self.decoding.state.defer(len(batch.inside.pairs))

    def record_inside(self, output: StepOutput) -> None:
        for request, generation in self.decoding.record(output):
            self._update(request, request.finish, generation)

    def take_answers(self) -> None:
        """Lets requests whose callers have chosen their tokens go on."""
        asking, self.asking = self.asking, []
        for request in asking:
            if request in self._decoding:
                self._update(request, request.take_answers, self.decoding)

    def take_finished(self) -> list[RequestState]:
        finished, self._finished = self._finished, []
        return finished

    def _update(self, request: RequestState, change: Callable[..., None], *args: object) -> None:
        try:
            change(*args)
        except Exception as error:  # it costs this request alone
            if is_out_of_memory(error):
                raise
            request.finish(error)
        if isinstance(request.result, NotFiniteError) and not request.isolated:
            # Attention multiplies later tokens' values by 0, which keeps a NaN. So one may have come from a wrong
            # guess, or from another request by way of a shared prefix.
            self.remove(request)
            request.isolated = True
            request.start()
            self._continuing[request.quota.background].appendleft(request)
        elif request.done:
            self.remove(request)
            self._finished.append(request)
        elif isinstance(request, LockstepState) and request.questions:
            self.asking.append(request)

    def _attach(self, request: RequestState) -> bool:
        """Leases all the request's sequences or none. A new recipe leaves room for the second passes of others."""
        attached, end, held = [], request.quota.cache_tokens, self.cache.held
        with self.cache.apart() if request.isolated else nullcontext():
            for sequence in request.sequences:
                if not sequence.attach(self.cache, end, request.quota.salt):
                    break
                attached.append(sequence)
        added = self.cache.held - held  # a prefix that others hold takes no more room
        room = 2 * added if self.active and request.owner not in self._pins else 0
        if len(attached) == len(request.sequences) and (not room or held + added + room <= end):
            self._pins.setdefault(request.owner, [])
            return True
        for sequence in attached:
            self.cache.release(sequence.lease)
        return False


def _backlog(requests: Iterable[RequestState]) -> int:
    """Tokens that the requests have ready and not computed, apart from one decoding row a sequence.

    A shared prefix is computed once, so it counts once, and not at all if another request holds it too.
    """
    sequences = [each for request in requests for each in request.sequences]
    holders = Counter(node for each in sequences for node in each.lease.leaf.path())
    shared = sum(len(node.tokens) - node.computed for node, count in holders.items() if count == node.holders)
    return shared + sum(max(0, len(each.tokens) - max(each.computed, each.shared) - 1) for each in sequences)
