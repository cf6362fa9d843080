import itertools

import pytest

from gpt2run.loadtest.prompts import natural_prompts
from gpt2run.text.tokenizer import Tokenizer
from tests.support.checkpoints import read


def first(count, count_tokens, n_tokens, seed=0):
    return list(itertools.islice(natural_prompts(count_tokens, n_tokens, seed), count))


def words(text):
    return len(text.split())


def assert_exact_lengths(model, lengths):
    tokenizer = Tokenizer(read(model).vocabulary)
    for n_tokens in lengths:
        prompts = first(60, lambda text: len(tokenizer.encode(text)), n_tokens)
        assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {n_tokens}


def test_prompts_have_the_stated_length_in_bytes(tiny_model):
    assert_exact_lengths(tiny_model, (6, 30, 100))


@pytest.mark.slow
def test_prompts_have_the_stated_length_in_gpt2s_tokens(real_model):
    assert_exact_lengths(real_model, (1, 6, 30, 900))


def test_prompts_part_at_once_and_follow_their_seed():
    prompts = first(24_000, words, 3)
    assert len(set(prompts)) == len(prompts)
    assert all(a.split()[0] != b.split()[0] for a, b in itertools.pairwise(prompts))
    assert first(9, words, 50, seed=1) == first(9, words, 50, seed=1) != first(9, words, 50)


def test_no_sentence_comes_twice():
    sentences = [each for prompt in first(3, words, 1000) for each in prompt.split(". ")[:-1]]
    assert len(set(sentences)) == len(sentences) > 200
