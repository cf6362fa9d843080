"""Guesses a sequence's next tokens from what followed the same tokens earlier in it."""

MOST_GUESSES = 7
# The chance that a guess is right after a match of at least that many tokens, until the sequence
# has shown its own. Each counts as PRIOR_WEIGHT guesses.
PRIORS = {8: 0.85, 4: 0.6, 3: 0.45, 2: 0.3, 1: 0.12}
PRIOR_WEIGHT, MEMORY = 4, 0.95


class Guesser:
    """It learns from every token whether or not a guess was fed, so a bad spell costs nothing."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which `str` searches quickly
        self._rights = dict.fromkeys(PRIORS, 0.0)
        self._tries = dict.fromkeys(PRIORS, 0.0)
        self._expected: list[tuple[int, str]] = []  # a match's length and a token, as last guessed

    def guess(self, token_ids: list[int], least_chance: float) -> tuple[int, ...]:
        """The guesses whose chance of being reached and right is at least that."""
        new = "".join(map(chr, token_ids[len(self._text) :]))
        for (length, expected), token in zip(self._expected, new, strict=False):
            self._tries[length] = MEMORY * self._tries[length] + 1
            self._rights[length] = MEMORY * self._rights[length] + (token == expected)
            if token != expected:
                break
        text = self._text = self._text + new
        self._expected = []
        matches = ((n, text.rfind(text[-n:], 0, -1)) for n in PRIORS if n < len(text))
        matched, at = next(((n, at) for n, at in matches if at >= 0), (0, 0))
        if not matched:
            return ()
        following = (
            text[at + matched : at + matched + MOST_GUESSES] * MOST_GUESSES
        )  # a loop goes on
        chance, worthwhile = 1.0, 0
        for number, token in enumerate(following[:MOST_GUESSES]):
            length = next(n for n in PRIORS if n <= matched + number)
            self._expected.append((length, token))
            rights = self._rights[length] + PRIOR_WEIGHT * PRIORS[length]
            chance *= rights / (self._tries[length] + PRIOR_WEIGHT)
            if chance < least_chance:
                break
            worthwhile += 1
        return tuple(map(ord, following[:worthwhile]))
