import random

from gpt2run.engine.speculation import MOST_GUESSES, Guesser
from gpt2run.engine.types import Job
from tests.support.fakes import Rig, SumBackend


def test_a_loop_is_guessed_to_go_on_and_new_text_is_not_guessed():
    assert Guesser().guess([1, 2, 3] * 5 + [1], 0.1) == (2, 3, 1, 2, 3, 1, 2)
    assert Guesser().guess([*range(50), 55_300], 0) == ()


def test_it_backs_off_while_guesses_miss_and_comes_back():
    guesser, generator, tokens, fed = Guesser(), random.Random(0), [], []
    for _ in range(400):
        tokens.append(generator.randrange(60))
        fed.append(len(guesser.guess(tokens, 0.1)))
    assert sum(fed[100:]) < 0.25 * 300
    for token in tokens[:40]:
        tokens.append(token)
        guesses = guesser.guess(tokens, 0.1)
    assert guesses == tuple(tokens[40 : 40 + MOST_GUESSES])


def most_draws(job, **options):
    rig = Rig(features=["speculation"], **options)
    rig.complete(job)
    return max(len(span.draws) for step in rig.backend.steps for span in step)


def test_nothing_is_guessed_in_a_full_batch_or_without_slack():
    zeros = {"prompts": [[0] * 2], "max_tokens": 4}
    assert most_draws(Job(**zeros)) > 1
    assert most_draws(Job(**zeros, samples=4)) == 1
    rig = Rig(features=["speculation"])
    rig.submit(Job([[0] * 9], 50, deadline_s=Rig().submit(Job([[0] * 9], 50)).alone_s))
    rig.step(10)
    assert {len(span.draws) for step in rig.backend.steps[-8:] for span in step} == {1}


def test_prefill_is_large_alone_and_small_beside_a_stream():
    backend = SumBackend()
    backend.prefill_chunk = 64
    rig = Rig(backend)
    rig.complete(Job([[1] * 100], 1))
    assert len(backend.steps[-2][0].token_ids) == 64
    rig.submit(Job([[1]], 99))
    rig.step()
    rig.submit(Job([[1] * 100], 1))
    rig.step()
    assert 8 <= len(backend.steps[-1][1].token_ids) <= 24
