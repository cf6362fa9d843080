import msgspec
import pytest

from gpt2run.errors import UserError
from gpt2run.models.formats.tokenizer_files import find_end_id, read_vocabulary
from gpt2run.text.vocabulary import Vocabulary
from tests.support.models import MERGES, TOKENS, write_json

OWN = msgspec.to_builtins(Vocabulary(TOKENS, MERGES))
IDS = {token: id for id, token in enumerate(TOKENS)}
WHOLE = {
    "model": {"type": "BPE", "vocab": IDS, "merges": MERGES},
    "pre_tokenizer": {"type": "ByteLevel"},
}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", "", "WordPiece"),
        ("vocabulary.json", {"tokens": 1}, "something else"),
        ("vocabulary.json", OWN | {"tokens": [*TOKENS, "x"]}, f"found {len(TOKENS) + 1}"),
        ("tokenizer.json", WHOLE | {"normalizer": {"type": "BertNormalizer"}}, "BertNormalizer"),
        ("tokenizer.json", WHOLE | {"added_tokens": [{"id": 0, "content": "a"}]}, "another id"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused_by_name(name, content, message, tmp_path):
    write_json(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_vocabulary(tmp_path, len(TOKENS))


def test_our_own_form_is_read_and_needs_an_end_token(tmp_path):
    write_json(tmp_path / "vocabulary.json", OWN | {"tokens": TOKENS[:-1]})
    vocabulary = read_vocabulary(tmp_path, len(TOKENS))
    assert vocabulary == Vocabulary(TOKENS[:-1], MERGES)
    with pytest.raises(UserError, match="Set eos_token_id"):
        find_end_id(tmp_path, vocabulary, None)
