import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.models.formats.tokenizer_files import read_vocabulary
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.text.vocabulary import BYTE_OF_CHARACTER, Vocabulary


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return Tokenizer(read_vocabulary(real_model, 50257))


def test_it_passes_the_published_vectors(tokenizer, test_data):
    inputs = (test_data / "ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
    lines = (test_data / "ggml-vocab-gpt-2.gguf.out").read_text().split("\n")[:-1]
    assert len(texts) == len(lines) == 46
    assert [tokenizer.encode(text) for text in texts] == [list(map(int, x.split())) for x in lines]


@given(st.text())
def test_any_text_comes_back_exactly(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_markers_in_a_prompt_are_ordinary_text(tokenizer):
    assert len(tokenizer.encode("<|endoftext|>")) == len(tokenizer.encode("<|startoftext|>")) == 7
    assert tokenizer.decode([50256]) == "<|endoftext|>"


def test_the_pair_of_files_gives_the_same_vocabulary_as_tokenizer_json(real_model, tmp_path):
    (tmp_path / "encoder.json").symlink_to(real_model / "vocab.json")
    (tmp_path / "vocab.bpe").symlink_to(real_model / "merges.txt")
    assert read_vocabulary(tmp_path, 50257) == read_vocabulary(real_model, 50257)


def test_a_tokens_bytes_follow_gpt2s_spelling_unless_it_is_not_spelt_so():
    small = Tokenizer(Vocabulary([*BYTE_OF_CHARACTER, "<é nd>", "日本"], []))
    assert b"".join(map(small.token_bytes, range(256))) == bytes(BYTE_OF_CHARACTER.values())
    assert small.decode([256, 257, 999]) == "<é nd>日本"
