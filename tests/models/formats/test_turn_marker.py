import pytest

from gpt2run.models.formats.turn_marker import declared_turn_marker
from gpt2run.text.vocabulary import Vocabulary
from tests.support.models import write_json

DIALOGPT = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
CONVERSATIONAL = {"task_specific_params": {"conversational": {"max_length": 1000}}}


@pytest.mark.parametrize(
    ("options", "config", "marker"),
    [
        ({"chat_template": DIALOGPT}, {}, "<end>"),
        ({"chat_template": DIALOGPT, "eos_token": {"content": "</s>"}}, {}, "</s>"),
        ({}, CONVERSATIONAL, "<end>"),
        ({}, {"task_specific_params": {"text-generation": {}}}, ""),
        ({"chat_template": None}, {"task_specific_params": 3}, ""),
    ],
)
def test_the_marker_is_told_from_the_files(tmp_path, options, config, marker):
    write_json(tmp_path / "tokenizer_config.json", options)
    assert declared_turn_marker(tmp_path, config, "<end>") == marker


def test_a_template_in_its_own_file_is_read_and_another_format_is_named(tmp_path, caplog):
    file = tmp_path / "chat_template.jinja"
    file.write_text("{%- for m in messages %}\n{{- m['content'] + eos_token }}\n{%- endfor %}")
    assert declared_turn_marker(tmp_path, {}, "<end>") == "<end>"
    file.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}")
    assert declared_turn_marker(tmp_path, CONVERSATIONAL, "<end>") == ""
    assert "[chat]" in caplog.text


def test_the_marker_is_outside_the_fingerprint():
    assert Vocabulary(["a"], [], turn_marker="a").identity() == Vocabulary(["a"], []).identity()
