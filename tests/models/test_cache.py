"""What makes a checkpoint be converted again, and what does not."""

import pytest

from tests.support.backends import fetched
from tests.support.checkpoints import edit_json
from tests.support.llamas import write_llama


@pytest.fixture
def converted(tmp_path):
    """Gives the model's entry, its chat template, and the identity of its file of weights."""
    model = write_llama(tmp_path / "model")

    def fetch():
        catalogue = fetched(model=str(model), precision="float32", cache_dir=tmp_path / "cache")
        [weights] = (tmp_path / "cache").glob("bundles/*/weights.bin")
        entry, state = catalogue.entries["model"], weights.stat()
        vocabulary = catalogue.vocabularies[entry.vocabulary_key]
        return entry.rules.template, vocabulary, (state.st_ino, state.st_mtime_ns)

    return model, fetch


def test_editing_a_template_keeps_the_converted_weights(converted):
    model, fetch = converted
    _, _, weights = fetch()
    (model / "template.toml").write_text("banned = 'words.txt'")
    for word in ("darn", "drat"):
        (model / "words.txt").write_text(word)
        (model / "template.toml~").write_text(word)
        (model / "chat_template.jinja").write_text(f"Say {word}")
        template, vocabulary, same = fetch()
        assert (template.banned, f"Say {word}".encode() in vocabulary) == ([word], True)
        assert same == weights
    (model / "template.toml").unlink()
    assert fetch()[::2] == (None, weights)


@pytest.mark.slow
def test_editing_the_config_or_the_merges_converts_again(converted):
    model, fetch = converted
    states = {fetch()[2]}
    edit_json(model / "config.json", rope_theta=99)
    states.add(fetch()[2])
    (model / "merges.txt").write_text("Ġ t\n")
    assert len(states | {fetch()[2]}) == 3
