"""Rate limits in tokens. They are kept in the runner, so that they hold across workers."""

import time
from collections import Counter

from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, Refusal, Refused


class RateLimit:
    """A job reserves all that it could use, and pays at its end for what it did use."""

    def __init__(self, rates: str | None) -> None:
        self._rates = []
        if rates:  # `limits` is slow to import
            from limits import parse_many, storage, strategies

            self._rates = parse_many(rates)
            self._limiter = strategies.FixedWindowRateLimiter(storage.MemoryStorage())
        self._payers: dict[SequenceGroup, str] = {}
        self._reserved: Counter[str] = Counter()

    def check(self, payer: str, job: Job) -> None:
        cost = _most_tokens(job)
        for rate in self._rates:
            if cost > rate.amount:
                message = (
                    f"this request may use {cost} tokens, its prompt included, and the rate limit "
                    f"is {rate}; ask for fewer"
                )
                raise Refused(Refusal("invalid_request", message))
        waits_s = {}
        for rate in self._rates:
            resets_at, remaining = self._limiter.get_window_stats(rate, payer)
            if cost > remaining - self._reserved[payer]:
                waits_s[rate] = resets_at - time.time() if cost > remaining else 1
        if waits_s:
            rate = max(waits_s, key=waits_s.__getitem__)
            message = f"the rate limit in tokens is {rate}, and too little is left for {cost} more"
            raise Refused(Refusal("rate_limited", message, waits_s[rate]))

    def reserve(self, payer: str, group: SequenceGroup) -> None:
        if self._rates:
            self._payers[group] = payer
            self._reserved[payer] += _most_tokens(group.job)

    def settle(self, group: SequenceGroup) -> None:
        if self._rates:
            payer = self._payers.pop(group)
            self._reserved -= Counter({payer: _most_tokens(group.job)})
            used = sum(min(s.cached, s.prompt_length) + s.generated for s in group.sequences)
            for rate in self._rates:
                self._limiter.hit(rate, payer, cost=used)


def _most_tokens(job: Job) -> int:
    return job.samples * sum(map(len, job.prompts)) + job.size * job.max_tokens
