"""Distinct prompts in plain English, so that no cache or guess at repeats flatters a server."""

import itertools
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor


def _each(text: str) -> list[str]:
    return [" ".join(part.split()) for part in text.split(",")]


_NAMES = _each("""Adam, Alice, Anna, Ben, Brian, Carl, Chris, Dan, David, Eric, Eva, Frank, Fred,
    Gary, George, Henry, Ian, Jack, James, Jane, Julia, Kate, Kevin, Laura, Leo, Lisa, Maria, Mark,
    Mary, Nick, Oliver, Paul, Peter, Rachel, Robert, Rose, Sam, Sarah, Simon, Tom, Victor, Will""")
_TELLS = _each("""told, warned, reminded, assured, informed, showed, promised, convinced, persuaded,
    notified, advised, wrote, taught, texted""")
_WHO = _each("""the baker, a tired nurse, our neighbour, the new mayor, an old sailor, her cousin,
    two students, the night porter, a local farmer, his sister, the museum guide, some children,
    a young doctor, their teacher, the bus driver, my uncle, a stranger, the head gardener,
    three musicians, an engineer, the village priest, a reporter, several tourists, the judge""")
_DID = _each("""found, painted, sold, repaired, borrowed, dropped, hid, carried, ordered, measured,
    photographed, forgot, wrapped, examined, returned, bought, cleaned, described, moved, lost""")
_WHAT = _each("""a wooden chair, the spare key, an empty suitcase, a box of letters, the old clock,
    a silver ring, some rare coins, the last map, a red bicycle, an iron gate, the family piano,
    a basket of apples, four heavy books, a small boat, the kitchen table, an umbrella,
    a glass bowl, the winter coats, a bag of tools, an oil lamp, the missing portrait, a radio""")
_WHERE = _each("""near the station, behind the school, at the market, beside the river, in town,
    outside the library, under the bridge, on the way home, across the square, at a country fair,
    inside the barn, along the coast road, upstairs, by the harbour, in a side street, nearby""")
_WHEN = _each("""before dawn, last spring, on Monday, after lunch, during the storm, that evening,
    a week ago, while it snowed, around midnight, without a word, in a hurry, early today,
    for no clear reason, as the bells rang, once again, at closing time, by mistake, years later""")


def natural_prompts(
    count_tokens: Callable[[str], int], n_tokens: int, seed: int = 0
) -> Iterator[str]:
    """Prompts of `n_tokens` tokens each, without end. The same seed gives the same ones.

    No sentence comes twice in a prompt. Neighbours differ in their first word, and any two of the
    first 24,000 within three words. `count_tokens` is used only before this returns: GPT-2 encodes
    each word with its leading space on its own, so the counts of words add up.
    """
    phrases = [*_NAMES, *_TELLS, "that", *_WHO, *_DID, *_WHAT, *_WHERE]
    phrases += [f"{when}." for when in _WHEN] + [who.capitalize() for who in _WHO]
    words = sorted({f" {word}" for phrase in phrases for word in phrase.split()})
    texts = [*_NAMES, "A", *(f"A{word}" for word in words)]
    with ThreadPoolExecutor(8) as pool:  # each count may be a request
        counts = dict(zip(texts, pool.map(count_tokens, texts), strict=True))
    sizes = {word: counts[f"A{word}"] - counts["A"] for word in words}
    return _prompts(counts, sizes, n_tokens, random.Random(seed))


def _prompts(
    counts: dict[str, int], sizes: dict[str, int], n_tokens: int, chance: random.Random
) -> Iterator[str]:
    names, tells = chance.sample(_NAMES, len(_NAMES)), chance.sample(_TELLS, len(_TELLS))
    speakers = [name for name in names if counts[name] <= n_tokens] or [
        min(names, key=counts.__getitem__)
    ]
    for step, tell, speaker in itertools.cycle(
        itertools.product(range(1, len(names)), tells, speakers)
    ):
        listener = names[(names.index(speaker) + step) % len(names)]
        parts, left = [speaker], n_tokens - counts[speaker]
        for word in itertools.chain((tell, listener, "that"), _story(chance)):
            if left <= 0:
                break
            part = f" {word}"
            if sizes[part] > left:  # a shorter word ends it, or failing that a space
                part = chance.choice([w for w in sizes if sizes[w] == left] or [" "])
            parts.append(part)
            left -= sizes.get(part, 1)
        yield "".join(parts)


def _story(chance: random.Random) -> Iterator[str]:
    """Its words. Each list of phrases is used up before any of them comes again."""

    def deck(phrases: list[str]) -> Iterator[str]:
        while True:
            yield from chance.sample(phrases, len(phrases))

    told: set[tuple[str, ...]] = set()
    for sentence in zip(*map(deck, (_WHO, _DID, _WHAT, _WHERE, _WHEN)), strict=True):
        if sentence not in told:
            who, *rest = sentence
            yield from f"{who.capitalize() if told else who} {' '.join(rest)}.".split()
            told.add(sentence)
