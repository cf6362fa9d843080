"""What patterns, bans and context shifts cost, and that they hold on the real model."""

import itertools
import re
import tempfile
from pathlib import Path

from benchmarks.bundles import stock_bundle
from benchmarks.harness import closed_loop, ratio
from benchmarks.launcher import Server
from benchmarks.levers import prompts
from benchmarks.models import stock_tokenizer

ROUNDS = 15
COMMON = ["the", "a", "and", "in", "it", "he", "was", "to be"]
ITEM = r" (?P<name>[A-Z][a-z]{2,9}), aged (?P<age>[1-9][0-9])\."


def cost() -> None:
    tokenizer, texts = stock_tokenizer(), prompts(12)
    words = (tokenizer.decode([id]) for id in range(20_000, 50_000))
    asked = [next(texts) for _ in range(16 * ROUNDS)]  # a prompt with a banned word is refused
    rare = (
        w[1:]
        for w in words
        if re.fullmatch(" [a-z]{4,}", w) and w not in " " + " ".join(asked).lower()
    )
    banned = list(itertools.islice(rare, 1000))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "banned.txt").write_text("\n".join(banned))
        template = Path(folder, "rules.toml")
        template.write_text("banned = 'banned.txt'\npattern = '(?P<a>[^<.]+)[.](?P<b>[^<]+)<'")
        with (
            Server(model=stock_bundle()) as free,
            Server(model=stock_bundle(), template=template) as held,
        ):
            rates: dict[Server, list[float]] = {held: [], free: []}
            for number in range(ROUNDS):
                requests = [{"prefix": text, "length": 64} for text in asked[number::ROUNDS]]
                for server in reversed(rates) if number % 2 else rates:
                    rates[server].append(closed_loop(server.port, requests, 16).tokens_per_s())
    print(f"16 clients under a pattern and 1,000 bans, over none: {ratio(*rates.values()):.2f}")


def long_text(server: Server) -> None:
    def rate(length: int, seed: int) -> float:
        fields = {"length": length, "context_shift": True, "temperature": 1, "seed": seed}
        load = closed_loop(server.port, [fields | {"memory": "Ada keeps the lighthouse."}], 1)
        return load.tokens_per_s()

    print(f"The rate of 3,000 tokens, over that of 1,000: {rate(3000, 1) / rate(1000, 1):.2f}")


def guarantees(server: Server) -> None:
    fields = {"prefix": "The winner was", "regex": ITEM, "nsamples": 50, "length": 14}
    stopped = matched = 0
    for seed in range(20):
        reply = server.json("/", fields | {"seed": seed, "include_prefix": False})
        for text, reason in zip(reply["texts"], reply["finish_reasons"], strict=True):
            stopped += reason == "stop"
            matched += reason == "stop" and bool(re.fullmatch(ITEM, text))
    print(f"Of 1,000 items, {stopped} ended with stop, and {matched} of those match.")

    pushed = {stock_tokenizer().encode(word)[0]: 2 for word in (" the", " The", " th", " an", "e")}
    fields = {"prompt": "", "n": 16, "max_tokens": 100, "bad_words": COMMON, "ignore_eos": True}
    tokens, texts = 0, []
    for seed in range(32):
        biased = {"seed": seed, "logit_bias": pushed if seed % 2 else {}}
        reply = server.json("/v1/completions", fields | biased)
        tokens += reply["usage"]["completion_tokens"]
        texts += [choice["text"] for choice in reply["choices"]]
    text, words = "|".join(texts), "|".join(COMMON).replace(" ", r"\s+")
    whole = re.findall(rf"(?<![^\W_])(?:{words})(?![^\W_])", text, re.IGNORECASE)
    longer = re.findall(r"\b(?:the|and|was)[a-z]+", text)
    print(
        f"In {tokens:,} tokens: {len(whole)} banned words, {len(longer)} longer ones that hold one."
    )


def main() -> None:
    cost()
    with Server(model=stock_bundle()) as server:
        long_text(server)
        guarantees(server)


if __name__ == "__main__":
    main()
