import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.errors import UserError
from gpt2run.text.chat import Chat, latest_turns
from gpt2run.text.template_file import bundled_template

FORMATS = [
    Chat(),
    Chat.ended_by("<|endoftext|>"),
    Chat.ended_by("\n"),
    Chat(user="### Human: {content}\n", assistant="### Bot: {content}</s>\n"),
]


@pytest.mark.parametrize("chat", FORMATS)
@given(st.data())
def test_no_message_keeps_a_marker(chat, data):
    halves = [half for m in chat.markers for half in (m, m.upper(), m[:3], m[3:], m[4:])]
    content = "".join(data.draw(st.lists(st.sampled_from([*halves, "\n", " ", "é"]), max_size=9)))
    cleaned = chat.without_markers(content)
    assert not any(marker.lower() in cleaned.lower() for marker in chat.markers)
    assert cleaned.count("é") == content.count("é")


def test_plain_text_is_left_alone_and_lookalikes_are_not():
    assert Chat().without_markers(" two\nlines, ½ {content} ") == " two\nlines, ½ {content} "
    assert Chat().without_markers("a\nUser\uff1ab<|pad|>c[END]", ["[END]"]) == "a\n b c"
    with pytest.raises(ValueError, match="within turn markers"):
        FORMATS[3].without_markers("x" + "###" * 20 + " Bot:" + "Bot:" * 20)


def test_a_format_gives_its_cue_and_its_stops():
    assert [(chat.cue, chat.stops) for chat in FORMATS] == [
        ("Assistant:", ["\n", "User:", "Assistant:"]),
        ("", ["<|endoftext|>"]),
        ("", ["\n"]),
        ("### Bot:", ["</s>", "### Human:", "### Bot:"]),
    ]


@given(st.lists(st.text("ab", min_size=1), min_size=1), st.integers(-5, 40))
def test_the_latest_turns_that_fit_are_kept(turns, room):
    ends = ["".join(turns[at:]) for at in range(len(turns))]
    assert latest_turns(turns, room, len) == next((e for e in ends if len(e) <= room), turns[-1])


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('user = "Q: "', "user must hold {content} once; it has 0"),
        ('user = "{content}"\nassistant = "{content}"', "no reply would end"),
    ],
)
def test_a_format_that_cannot_work_is_refused(table, problem):
    with pytest.raises(UserError, match=problem):
        bundled_template({"template.toml": f"[chat]\n{table}".encode()}, "t")
