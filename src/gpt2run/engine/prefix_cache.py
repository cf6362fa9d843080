"""Finds the start of a sequence in the KV cache, so that it is not computed again."""

from typing import NamedTuple

from gpt2run.engine.kv_budget import KvBudget
from gpt2run.engine.sequence import Sequence
from gpt2run.engine.types import common_length

FEWEST_TOKENS = 8  # a shorter start is computed as quickly as it is copied


class _Entry(NamedTuple):
    model: str
    client: str
    token_ids: list[int]


class PrefixCache:
    """What free slots still hold. It gives each sequence that starts its slot.

    A quick reply would show that a prompt had been seen. So a client finds only its own tokens,
    and a template's fixed start.
    """

    def __init__(self, kv: KvBudget) -> None:
        self._kv = kv
        self._entries: dict[int, _Entry] = {}  # by slot, the oldest first

    def start(self, sequence: Sequence, running: list[Sequence]) -> None:
        """Reserves a slot for it, and sets the count of its tokens that are there."""
        kv, model, tokens = self._kv, sequence.group.model, sequence.kv_tokens
        found, source = self._longest(sequence, running)
        entry = self._entries.get(source)
        # Going on in an entry's own slot overwrites its end, so a short match is copied out.
        if entry and (
            2 * found >= len(entry.token_ids)
            or not kv.fits(model, tokens + kv.resident_tokens(source, model))
        ):
            slot = source
        else:
            age = {slot: number for number, slot in enumerate(self._entries)}
            free = [slot for slot in kv.free_slots(model) if slot != source]
            slot = min(free, key=lambda slot: age.get(slot, -1))
        self._entries.pop(slot, None)
        kv.reserve(slot, model, tokens, source if found and slot != source else None, found)
        sequence.slot, sequence.cached = slot, found
        sequence.prompt_read = max(sequence.prompt_read, min(found, sequence.prompt_length))

    def leave(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        group = sequence.group
        self._kv.free(sequence.slot)
        if group.model.prefix_cache and sequence.cached >= FEWEST_TOKENS:
            cached = sequence.token_ids[: sequence.cached]
            self._entries[sequence.slot] = _Entry(group.model.name, group.client, cached)

    def _longest(self, sequence: Sequence, running: list[Sequence]) -> tuple[int, int]:
        """The tokens that can be had, and their slot. The last is always fed, for its logits."""
        model, ids, best = sequence.group.model, sequence.token_ids, (0, -1)
        if not model.prefix_cache or sequence.scores_prompt or len(ids) <= FEWEST_TOKENS:
            return best
        for slot in [s for s, entry in self._entries.items() if entry.model == model.name]:
            if not self._kv.resident_tokens(slot, model):  # the budget took it back
                del self._entries[slot]
        held = [(slot, *entry, len(entry.token_ids)) for slot, entry in self._entries.items()]
        for each in running:
            assert each.slot is not None
            held.append(
                (each.slot, each.group.model.name, each.group.client, each.token_ids, each.cached)
            )
        for slot, name, client, other, cached in held:
            most = len(ids) - 1 if client == sequence.group.client else sequence.job.shared_tokens
            most = min(most, len(ids) - 1, cached)
            if name == model.name and ids[:FEWEST_TOKENS] == other[:FEWEST_TOKENS]:
                found = common_length(ids, other, most)
                if found >= FEWEST_TOKENS and found > best[0]:
                    best = found, slot
        return best


class NoPrefixCache(PrefixCache):
    """For forecasts, which count on a miss."""

    def start(self, sequence: Sequence, running: list[Sequence]) -> None:
        model = sequence.group.model
        sequence.slot = self._kv.free_slots(model)[0]
        self._kv.reserve(sequence.slot, model, sequence.kv_tokens)
        if sequence.shares_prompt and sequence.prompt_number in sequence.group.prompts_read:
            sequence.cached = sequence.prompt_length - 1  # but a request's samples always hit
