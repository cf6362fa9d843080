"""Regular expressions and JSON schemas as masks of tokens, through llguidance."""

import functools
import re
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from gpt2run.errors import UserError

PATTERNS_KEPT = 16


class _LongestFirst:
    """What llguidance asks of a tokenizer. It encodes only the text that a pattern forces."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_ids: tuple[int, ...]) -> None:
        self.eos_token_id, self.special_token_ids = end_ids[0], list(end_ids)
        self.tokens = [data or b"\xff<unused %d>" % id for id, data in enumerate(tokens)]
        self._ids = {data: id for id, data in enumerate(tokens) if id not in end_ids}

    def __call__(self, data: bytes) -> list[int]:
        ids, at = [], 0
        while at < len(data):
            ends = range(min(len(data), at + 24), at, -1)
            end = next((end for end in ends if data[at:end] in self._ids), at + 1)
            ids.append(self._ids.get(data[at:end], 0))
            at = end
        return ids


@dataclass(frozen=True)
class Pattern:
    """Matchers at their start, to be copied."""

    with_marker: LLMatcher  # the text, and then perhaps the marker that ends it
    alone: LLMatcher
    tokenizer: LLTokenizer

    def matches(self, text: str) -> bool:
        matcher = self.alone.deep_copy()
        return matcher.consume_tokens(self.tokenizer.tokenize_str(text)) and matcher.is_accepting()


class PatternCompiler:
    def __init__(self, tokens: list[bytes], end_ids: tuple[int, ...]) -> None:
        wrapper = TokenizerWrapper(_LongestFirst(tokens, end_ids))
        self._tokenizer = LLTokenizer(wrapper, eos_token=list(end_ids))
        self.compile = functools.lru_cache(PATTERNS_KEPT)(self._compile)

    def _compile(self, regex: str, json_schema: str, markers: tuple[str, ...]) -> Pattern:
        """Raises unless some text can match, within llguidance's limits on size."""
        if json_schema:
            # GPT-2 would write white space for ever.
            compact = LLMatcher.grammar_from_json_schema(
                json_schema, overrides={"whitespace_flexible": False}
            )
            alone = self._matcher(compact, "the JSON schema")
            return Pattern(alone, alone, self._tokenizer)
        # The whole text must match anyway, and llguidance takes no anchors.
        regex = re.sub(r"^(?:\^|\\A)|(?<!\\)(?:\$|\\[zZ])$", "", regex)
        alone = with_marker = self._matcher(LLMatcher.grammar_from_regex(regex), "the pattern")
        if ends := "|".join("".join(f"\\x{{{ord(c):x}}}" for c in marker) for marker in markers):
            grammar = LLMatcher.grammar_from_regex(f"(?:{regex})(?:{ends})?")
            with_marker = self._matcher(grammar, "the pattern")
        return Pattern(with_marker, alone, self._tokenizer)

    def _matcher(self, grammar: str, what: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            cause = " ".join(trial.get_error().partition("<state>")[0].split())[:300]
            raise UserError(f"{what} cannot be used: {cause}")
        if trial.is_stopped() and not trial.is_accepting():
            raise UserError(f"{what} cannot be used: no text matches it")
        return matcher
