"""The engine and the rules together, in every dialect and under every ending."""

import csv
import re
from difflib import SequenceMatcher
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.client.errors import ApiError
from gpt2run.dialects.chat import Chat
from gpt2run.dialects.completions import Completions
from gpt2run.dialects.generate import Generate
from gpt2run.dialects.hugging_face import TextGeneration
from gpt2run.engine.types import Refused
from gpt2run.text import chat
from gpt2run.text.corpus_index import index_corpus, words_of
from gpt2run.text.template import Rule, Template
from tests.support.reciter import Reciter, Site

END = "<|endoftext|>"
NAMES = ["Willow Tonic", "Crow", "York Wine"]
ROWS = [
    ": Willow Tonic. Cools a fever in New York before dawn.",
    ": Crow. Makes a Yorkshire 猫 sing at dawn[pad] in a tree.",
    ": York Wine. Makes birds follow you in New Jersey.",
]
PIECES = [
    *(" Willow", " Tonic", " Crow", " York", "shire", " Yor", " New", " Wine", " Jersey", " in"),
    *(" Makes", " Cools", " a", " fever", " dawn", " sing", "k b", ".<", "<|", "endof", "text"),
    *("|>", "[pad]", "[p", "猫"),
]
BANS = {"York": r"\byork\b", "New Jersey": r"\bnew\s+jersey\b", "猫": "猫", "fev*": r"\bfev"}
PATTERN = r" (?P<name>[A-Za-z ]+)\. (?P<effect>[^.<]+\.)"
HASHES = index_corpus([row.replace("[pad]", "") for row in ROWS], 3, {"name": NAMES})
RULES = {
    "bans": {"banned": [*BANS]},
    "copying": {"max_copied_words": 3},
    "novel": {"pattern": PATTERN, "novel": ["name"]},
    "all": {"banned": [*BANS], "max_copied_words": 3, "pattern": PATTERN, "novel": ["name"]},
}
RECITER = Reciter([row + END for row in ROWS], PIECES, n_ctx=48)


def site_with(**rules):
    turns = chat.Chat(system="{content}", user="{content}", assistant="{content}" + END)
    common = {"prompt": "{prefix}:", "reply": "", "end": END, "cut": ["[pad]"], "chat": turns}
    return Site(RECITER, Template(**common, **rules), HASHES)


SITES = {name: site_with(**rules) for name, rules in RULES.items()}


def generate(site, common, length, samples, **timing):
    reply = site.ask(Generate, common | {"length": length, "nsamples": samples}, **timing)
    if common["stream"]:
        texts = ["".join(e["text"] for e in reply if e["index"] == i) for i in range(samples)]
        reply = reply[-1] | {"texts": texts}
    all_fields = reply.get("all_fields", [None] * samples)
    return [
        {"text": text, "fields": fields, "finish": finish}
        for text, fields, finish in zip(
            reply["texts"], all_fields, reply["finish_reasons"], strict=True
        )
    ]


def choices_of(reply, samples):
    choices = [
        c for each in (reply if isinstance(reply, list) else [reply]) for c in each["choices"]
    ]
    return [[choice for choice in choices if choice["index"] == at] for at in range(samples)]


def ending_of(parts):
    return {"fields": parts[-1].get("fields"), "finish": parts[-1]["finish_reason"]}


def completions(site, common, length, samples, **timing):
    fields = common | {"max_tokens": length, "n": samples, "logprobs": 3}
    return [
        {
            "text": "".join(part["text"] for part in parts),
            "tokens": b"".join(
                bytes.fromhex(token[6:].replace("\\x", "")) if "bytes:" in token else token.encode()
                for part in parts
                for token in part["logprobs"]["tokens"]
            ).decode(errors="replace"),
            "alternatives": [
                token
                for part in parts
                for own, top in zip(
                    *map(part["logprobs"].get, ("tokens", "top_logprobs")), strict=True
                )
                for token in top
                if token != own
            ],
            **ending_of(parts),
        }
        for parts in choices_of(site.ask(Completions, fields, **timing), samples)
    ]


def chats(site, common, length, samples, **timing):
    fields = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 3}
    reply = site.ask(Chat, common | fields | {"max_tokens": length, "n": samples}, **timing)
    found = []
    for parts in choices_of(reply, samples):
        tokens = [t for part in parts for t in (part.get("logprobs") or {"content": []})["content"]]
        others = [o["token"] for t in tokens for o in t["top_logprobs"] if o["token"] != t["token"]]
        text = "".join((part.get("message") or part["delta"])["content"] for part in parts)
        spelt = bytes(byte for token in tokens for byte in token["bytes"]).decode(errors="replace")
        found.append({"text": text, "tokens": spelt, "alternatives": others, **ending_of(parts)})
    return found


def text_generation(site, common, length, samples, **timing):
    parameters = {"max_new_tokens": length, "details": True, "top_n_tokens": 3}
    reply = site.ask(TextGeneration, common | {"inputs": "", "parameters": parameters}, **timing)
    if common["stream"]:
        pairs = [(event["token"], event.get("top_tokens", [])) for event in reply]
        reply = reply[-1]
    else:
        pairs = list(zip(reply["details"]["tokens"], reply["details"]["top_tokens"], strict=True))
    return [
        {
            "text": reply["generated_text"],
            "tokens": "".join(token["text"] for token, _ in pairs),
            "alternatives": [o["text"] for t, top in pairs for o in top if o["id"] != t["id"]],
            "fields": reply.get("fields"),
            "finish": reply["details"]["finish_reason"],
        }
    ]


def leaks(sample, rules):
    text, others = sample["text"], [*sample.get("alternatives", ())]
    views = [text, *(sample["fields"] or {}).values(), *others]
    if "banned" in rules:
        ascii_words = re.IGNORECASE | re.ASCII
        yield from (b for b, p in BANS.items() for view in views if re.search(p, view, ascii_words))
    if "max_copied_words" in rules:
        words, rows = (
            words_of(text),
            [f" {' '.join(words_of(r.replace('[pad]', '')))} " for r in ROWS],
        )
        runs = (f" {' '.join(words[at : at + 4])} " for at in range(len(words) - 3))
        yield from (run for run in runs if any(run in row for row in rows))
    if "novel" in rules:
        names = [text.partition(".")[0], (sample["fields"] or {}).get("name", ""), *others]
        yield from (name for name in names if words_of(name) in map(words_of, NAMES))
    yield from (marker for view in views for marker in (END, "[pad]") if marker in view)
    if sample["finish"] in ("length", "deadline"):
        yield from (m[:n] for m in (END, "[pad]") for n in range(1, len(m)) if text.endswith(m[:n]))


@settings(max_examples=120)
@given(
    st.sampled_from(list(RULES)),
    st.integers(0, 9999),
    st.integers(1, 70),
    st.lists(st.sampled_from(["k", "s", " b", "t|", "ad", "endo", ". ", "c"]), max_size=2),
    st.booleans(),
    st.integers(1, 3),
    st.none() | st.integers(1, 40),
    st.none() | st.integers(1, 20),
)
@pytest.mark.parametrize("dialect", [generate, completions, chats, text_generation])
def test_nothing_leaks_and_a_stream_equals_the_whole(
    dialect, name, seed, length, stops, shifts, samples, steps_allowed, rivals_at
):
    def ask(stream, rivals_at=rivals_at):
        common = {"seed": seed, "stop": stops, "context_shift": shifts, "stream": stream}
        timing = {"steps_allowed": steps_allowed, "rivals_at": rivals_at}
        try:
            return dialect(
                SITES[name], common, length if shifts else length % 40 + 1, samples, **timing
            )
        except Refused as refused:
            assert (refused.refusal.code, bool(steps_allowed)) == ("overloaded", True)
            return []

    whole = ask(stream=False)
    assert ask(stream=True) == whole
    assert steps_allowed or ask(False, rivals_at=None) == whole
    for sample in whole:
        assert list(leaks(sample, RULES[name])) == [], sample
        assert sample.get("tokens", sample["text"]) == sample["text"]


def test_without_its_rules_the_same_model_leaks_in_every_way():
    common = {"stop": [], "context_shift": False, "stream": False}
    site = site_with(pattern=PATTERN)
    samples = [s for seed in range(30) for s in generate(site, common | {"seed": seed}, 40, 3)]
    for rules in RULES.values():
        assert sum(bool(list(leaks(sample, rules))) for sample in samples) > 9


@pytest.mark.parametrize("stop", ["t|", "endo", "<", "|>"])
def test_a_stop_within_a_marker_shows_none_of_it(stop):
    site = Site(
        Reciter([f": Hi{END}"], PIECES, fidelity=1), Template(prompt=":", reply="", end=END)
    )
    assert site.ask(Generate, {"stop": stop})["text"] == " Hi"
    assert site.ask(TextGeneration, {"inputs": "", "stop": stop})["generated_text"] == " Hi"


def test_a_copied_row_with_a_fixed_tail_is_mended_at_the_last_free_choice():
    with (Path(__file__).parents[1] / "fixtures/fixed-tail.csv").open(encoding="utf-8") as file:
        rows = ["{Gang}: {Gericht}, {Zeit} Minuten".format(**row) for row in csv.DictReader(file)]
    pattern = r" (?P<Gericht>[^\n<,]+?), (?P<Zeit>[0-9]{1,2}) Minuten"
    template = Template("Suppe:", "Suppe:", END, pattern=pattern, max_copied_words=9)
    reciter = Reciter([row + END for row in rows], [" Minuten", " Min", "uten"], fidelity=1)
    site = Site(reciter, template, index_corpus(rows, 9))
    reply = site.ask(Generate, {"nsamples": 8, "seed": 1, "length": 40})
    assert set(reply["finish_reasons"]) == {"stop"}
    assert {*rows}.isdisjoint(reply["texts"])


def test_a_marker_may_repeat_an_ngram_of_the_prompt():
    template = Template(prompt=f"a{END}:", reply="", end=END)
    site = Site(Reciter([f": Hi{END}"], [], fidelity=1), template)
    reply = site.ask(Generate, {"no_repeat_ngram_size": 3})
    assert (reply["text"], reply["finish_reason"]) == (" Hi", "stop")


def test_tokens_that_are_taken_back_are_charged_and_forecast():
    site = SITES["all"]
    usage = site.ask(Generate, {"seed": 2, "length": 30})["usage"]
    group, rig = site.runner.group, site.runner.rig
    assert group.tokens_used > usage["total_tokens"]
    assert rig.engine._costs.redraws(rig.card) > 0
    assert rig.submit(group.job).alone_s > group.alone_s
    site.ask(Generate, {"seed": 2, "length": 30, "stop": "e"})
    group, rig = site.runner.group, site.runner.rig
    assert group.sequences[0].output.discarded > 0 == rig.engine._costs.redraws(rig.card)


def test_a_deadline_that_leaves_no_text_is_no_success():
    with pytest.raises(Refused, match="before any text"):
        SITES["novel"].ask(Generate, {"seed": 1}, steps_allowed=0)
    reply = SITES["bans"].ask(Completions, {"seed": 1, "max_tokens": 30}, steps_allowed=4)
    [choice] = reply["choices"]
    assert (choice["finish_reason"], choice["finish_cause"]) == ("length", "deadline")


def test_values_that_join_into_a_banned_word_are_refused():
    rules = {"a": Rule(), "b": Rule()}
    template = Template("{a}{b}", "{a}{b}", banned=["York"], fields=rules)
    with pytest.raises(ApiError, match="makes a word"):
        Site(RECITER, template).ask(Generate, {"a": "Yo", "b": "rk"})


CHINESE = "春天的小河边有一只白色的猫在Tom家的树下安静地睡觉"
JAPANESE = "あしたはコーヒーをのみながらうみのみえる駅までゆっくり歩きます"


@settings(max_examples=30)
@given(st.sampled_from([CHINESE, JAPANESE]), st.integers(0, 9999), st.integers(2, 8), st.booleans())
def test_two_characters_of_a_script_without_spaces_count_as_a_word(row, seed, most, stream):
    reciter = Reciter([row + END], sorted({*row, row[3:5], row[8:11]} - {*"Tom"}), fidelity=1)
    asked = {"prefix": row[:2], "length": 75, "seed": seed, "include_prefix": False}

    def longest_copy(template, **fields):
        site = Site(reciter, template, index_corpus([row], most))
        reply = site.ask(Generate, asked | fields)
        text = "".join(event["text"] for event in reply) if fields.get("stream") else reply["text"]
        ours, theirs = (each.replace("Tom", "T") for each in (row[:2] + text, row))
        return SequenceMatcher(None, ours, theirs).find_longest_match().size

    assert longest_copy(Template()) > 2 * most
    held = longest_copy(Template(max_copied_words=most), stream=stream)
    assert 2 < held <= 2 * most + ("T" in row)  # Only such a character ends a run of them.


def test_a_templates_length_is_the_default_even_above_that_of_generate():
    site = Site(Reciter(["a" * 20], [], n_ctx=2048, fidelity=1), Template(length=1100))
    assert site.ask(Generate, {"prefix": "a"})["usage"]["completion_tokens"] == 1100
