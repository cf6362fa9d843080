"""Hashes of a training text, by which copying from it is found. It holds none of the text.

The file is little-endian 64-bit numbers: the words in a run, and then the sorted hashes.
"""

import bisect
import hashlib
import itertools
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gpt2run.errors import UserError
from gpt2run.text.filenames import CORPUS_FILE

LONGEST_RUN = 7  # a longer run is known by all of its runs of this many words

_MAKE_INDEX = "run: gpt2run prepare MODEL --corpus TEXT --out DIR"
WORD = re.compile(r"[^\W_]+")
# Chinese and Japanese have no spaces, so a whole clause is one `WORD`. They are also read in signs,
# which are their characters and any other words, and this many signs count as a word.
SIGNS_A_WORD = 2
_UNSPACED = "\u3005\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# These are slow to compile, and most servers never need them.
UNSPACED, SIGN = f"[{_UNSPACED}]", rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+"


def words_of(text: str) -> list[str]:
    """Letter case, spaces and punctuation make no difference."""
    return [word.casefold() for word in WORD.findall(text)]


def count_words(text: str) -> int:
    characters = len(re.findall(UNSPACED, text))
    return len(re.findall(SIGN, text)) - characters + math.ceil(characters / SIGNS_A_WORD)


def index_corpus(
    texts: Iterable[str], max_copied_words: int, values: Mapping[str, Iterable[str]] | None = None
) -> bytes:
    """`texts` are the rows without their markers, and `values` has each column's, for `novel`."""
    run, hashes = min(max_copied_words + 1, LONGEST_RUN), array("Q")
    for text in texts:
        hashes.append(_hash("row", words := words_of(text)))
        hashes.extend(_hash("run", each) for each in _runs(words, run))
        if re.search(UNSPACED, text):
            runs = _runs([sign.casefold() for sign in re.findall(SIGN, text)], _signs_in(run))
            hashes.extend(
                _hash("signs", each) for each in runs if re.search(UNSPACED, "".join(each))
            )
    for name, column in (values or {}).items():
        hashes.append(_hash("column", [name]))
        hashes.extend(_hash(f"value {name}", words_of(value)) for value in column)
    return array("Q", [run, *(each for each, _ in itertools.groupby(sorted(hashes)))]).tobytes()


class CorpusIndex:
    def __init__(self, data: bytes | memoryview) -> None:
        numbers = memoryview(data).cast("Q")
        self.run, self._hashes = numbers[0], numbers[1:]

    def has_run(self, words: Sequence[str]) -> bool:
        """It may also be true of a run that is pieced together from several places."""
        return all(self._has("run", each) for each in _runs(words, self.run))

    def has_signs(self, signs: Sequence[str]) -> bool:
        return all(self._has("signs", each) for each in _runs(signs, _signs_in(self.run)))

    def has_row(self, text: str) -> bool:
        return self._has("row", words_of(text))

    def has_column(self, name: str) -> bool:
        return self._has("column", [name])

    def has_value(self, name: str, value: str) -> bool:
        return self._has(f"value {name}", words_of(value))

    def _has(self, kind: str, words: Sequence[str]) -> bool:
        at = bisect.bisect_left(self._hashes, wanted := _hash(kind, words))
        return at < len(self._hashes) and self._hashes[at] == wanted


def usable_index(
    data: bytes | memoryview | None, limit: int | None, novel: Sequence[str], model: str
) -> CorpusIndex:
    """Raises unless these hashes can hold a model to that `max_copied_words` and `novel`."""
    if not data or len(data) % 8:
        raise UserError(
            f"the template of {model} limits copying, and the model has no {CORPUS_FILE} with the "
            f"hashes of its training text; {_MAKE_INDEX}"
        )
    index = CorpusIndex(data)
    if limit and index.run > limit + 1:
        raise UserError(
            f"the {CORPUS_FILE} of {model} finds runs of {index.run} words or more, and its "
            f"template has max_copied_words = {limit}; {_MAKE_INDEX}"
        )
    if missing := [name for name in novel if not index.has_column(name)]:
        raise UserError(
            f"the template of {model} has {missing[0]} in `novel`, and its {CORPUS_FILE} has no "
            f"such column; {_MAKE_INDEX} --format FORMAT"
        )
    return index


def _signs_in(run: int) -> int:
    """A run is one more than may be copied."""
    return SIGNS_A_WORD * (run - 1) + 1


def _runs(units: Sequence[str], length: int) -> Iterator[Sequence[str]]:
    """From the end, where a growing text is likeliest to differ."""
    return (units[at : at + length] for at in reversed(range(len(units) - length + 1)))


def _hash(kind: str, words: Sequence[str]) -> int:
    digest = hashlib.blake2b(f"{kind}:{' '.join(words)}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
