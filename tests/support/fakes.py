"""A backend and a clock whose behaviour can be worked out on paper."""

from collections import defaultdict

from gpt2run.engine.admission.costs import Costs, calibrate
from gpt2run.engine.loop import Engine, Limits
from gpt2run.engine.types import ModelCard, Outcome


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class SumBackend:
    """The next token is the sum of the sequence's tokens, so a mix-up of caches shows."""

    n_vocab, n_ctx, end_id, prefill_chunk = 1000, 2048, 999, 8

    def __init__(self, clock=None, step_s=0.01, row_s=0.001):
        self.caches, self.steps = {}, []
        self.clock, self.step_s, self.row_s = clock or Clock(), step_s, row_s

    def step(self, spans):
        assert len({span.slot for span in spans}) == len(spans)
        self.steps.append(spans)
        self.clock.now += self.step_s + self.row_s * sum(len(span.token_ids) for span in spans)
        outcomes = []
        for span in spans:
            before = self.caches.get(span.slot, [])[: span.start]
            assert len(before) == span.start
            self.caches[span.slot] = before + span.token_ids
            cache = self.caches[span.slot]
            ends = range(len(cache) - len(span.draws) + 1, len(cache) + 1)
            outcomes.append(Outcome([sum(cache[:end]) % 997 for end in ends], []))
        return outcomes

    def release(self, slot, keep_tokens=0):
        if kept := self.caches.pop(slot, [])[:keep_tokens]:
            self.caches[slot] = kept

    def copy(self, source, slot, tokens):
        assert len(self.caches[source]) >= tokens
        self.caches[slot] = self.caches[source][:tokens]


def sums(prompt_ids, count):
    tokens = list(prompt_ids)
    for _ in range(count):
        tokens.append(sum(tokens) % 997)
    return tokens[len(prompt_ids) :]


def card_of(backend, name="a", size_bytes=1, **features):
    sizes = (backend.n_vocab, backend.n_ctx, backend.end_id, backend.prefill_chunk)
    return ModelCard(name, *sizes, size_bytes, kv_block_bytes=1, **features)


class Rig:
    """An engine that a test steps by hand, with all that it has reported.

    A model other than the first is a `SumBackend` that takes `load_s` to load.
    """

    def __init__(self, backend=None, max_batch=4, max_queue=8, load_s=0.5, features=(), **limits):
        self.features = dict.fromkeys(features, True)
        self.backend = backend or SumBackend()
        self.clock = getattr(self.backend, "clock", Clock())
        self.card, self.load_s = card_of(self.backend, **self.features), load_s
        costs = Costs(self.card, calibrate(self.backend, self.card, max_batch, self.clock))
        self.engine = Engine(Limits(max_batch, max_queue, **limits), costs, self.clock)
        self.engine.loaded(self.card, self.backend, load_s)
        self.backends, self.loads, self._loading = {"a": self.backend}, [], None
        self.updates = defaultdict(list)
        self.finished_at = {}

    def submit(self, job, model="a", size_bytes=1):
        return self.engine.submit(job, card_of(self.backend, model, size_bytes, **self.features))

    def step(self, count=1):
        for _ in range(count):
            if self._loading and self.clock.now >= self._loading[1]:
                model, self._loading = self._loading[0], None
                self.backends[model.name] = SumBackend(self.clock)
                self.engine.loaded(model, self.backends[model.name], self.load_s)
            progress = self.engine.run_round()
            if progress.load:
                self.loads.append((progress.load.model.name, progress.load.evict))
                self._loading = progress.load.model, self.clock.now + self.load_s
            if not progress.timings:
                self.clock.now += 0.01
            for group, update in progress.reports:
                self.updates[group, update.index].append(update)
                if update.finish:
                    self.finished_at[group] = self.clock.now

    def run_until(self, time):
        while self.clock.now < time:
            self.step()

    def run(self):
        for _ in range(200_000):
            if self.engine.occupancy() == (0, 0):
                return self
            self.step()
        raise AssertionError("the engine never finished")

    def tokens(self, group, index=0):
        return [id for update in self.updates[group, index] for id in update.token_ids]

    def finish(self, group, index=0):
        (reason,) = [update.finish for update in self.updates[group, index] if update.finish]
        return reason

    def complete(self, job):
        group = self.submit(job)
        return self.run().tokens(group)
