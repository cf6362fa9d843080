"""Sets some of the text aside, so that the model is measured on what it has not seen."""

import zlib

from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.corpus import Corpus, marked_up

FEWEST_ROWS, MOST_ROWS = 2, 200
FEWEST_TOKENS, MOST_TOKENS = 200, 4096


def split(
    corpus: Corpus, tokenizer: Tokenizer, n_vocab: int, share: float
) -> tuple[list[int], list[int]]:
    """The ids to train on, and those held out. The same text is always split in the same way."""
    ids = corpus.token_ids(tokenizer, n_vocab)
    if not corpus.is_rows:
        count = min(int(share * len(ids)), MOST_TOKENS)
        return (ids[:-count], ids[-count:]) if count >= FEWEST_TOKENS else (ids, [])
    # By their hashes, because tables are often sorted. A row's repeats go with it.
    distinct = sorted(set(corpus.texts), key=lambda row: (zlib.crc32(row.encode()), row))
    held = distinct[: min(int(share * len(distinct)), MOST_ROWS)]
    if len(held) < FEWEST_ROWS:
        return ids, []
    aside = set(held)
    kept = marked_up(row for row in corpus.texts if row not in aside)
    return tokenizer.encode(kept), tokenizer.encode(marked_up(held))[:MOST_TOKENS]
