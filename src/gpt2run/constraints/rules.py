"""Turns a job's constraints into what its sequences' guides share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from gpt2run.constraints.guide import Rules, TextGuide
from gpt2run.engine.types import Guide, Job, ModelCard, Refusal, Refused
from gpt2run.errors import UserError
from gpt2run.text.bans import ban_list
from gpt2run.text.corpus_index import usable_index
from gpt2run.text.vocabulary import Vocabulary, spelt_bytes

if TYPE_CHECKING:
    from gpt2run.constraints.pattern import PatternCompiler


class _Tokens:
    def __init__(self, vocabulary_json: bytes, n_vocab: int, end_ids: tuple[int, ...]) -> None:
        vocabulary = msgspec.json.decode(vocabulary_json, type=Vocabulary)
        self.bytes = [*map(spelt_bytes, vocabulary.tokens), *[b""] * n_vocab][:n_vocab]
        for token in vocabulary.added:
            self.bytes[token.id] = token.text.encode()
        self._end_ids = end_ids

    @functools.cached_property
    def patterns(self) -> "PatternCompiler":
        from gpt2run.constraints.pattern import PatternCompiler

        return PatternCompiler(self.bytes, self._end_ids)


_tokens = functools.lru_cache(2)(_Tokens)


def guides_for(
    job: Job, model: ModelCard, vocabulary_json: bytes, corpus_file: memoryview | None
) -> Callable[[int], Guide]:
    """Raises `Refused` if they cannot be met. A vocabulary's first pattern takes a while."""
    asked = job.constraints
    assert asked is not None
    tokens = _tokens(vocabulary_json, model.n_vocab, model.end_ids)
    pattern = corpus = None
    try:
        if asked.regex or asked.json_schema:
            pattern = tokens.patterns.compile(asked.regex, asked.json_schema, tuple(asked.markers))
        if asked.max_copied_words or asked.novel:
            corpus = usable_index(corpus_file, asked.max_copied_words, asked.novel, model.name)
    except UserError as error:
        raise Refused(Refusal("invalid_request", str(error))) from None
    try:
        bans = ban_list(tuple(asked.banned)) if asked.banned else None
    except ValueError as error:  # a template's words were checked when it was read
        refusal = Refusal("invalid_request", f"bad_words: {error}", param="bad_words")
        raise Refused(refusal) from None
    ends = model.end_ids if job.stop_at_end_token else ()
    rules = Rules(asked, tokens.bytes, ends, pattern, bans, corpus, job.max_tokens)
    return lambda number: TextGuide(rules, job.prompts[number], asked.openings[number])
