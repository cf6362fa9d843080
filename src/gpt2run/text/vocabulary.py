"""A BPE vocabulary, in the form that bundles store."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

END_OF_TEXT = "<|endoftext|>"

Normaliser = Literal["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]

# GPT-2's files spell each byte as a printable character: itself if it is one, else U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(_OTHERS)
}
# From that spelling to Latin-1. A character that spells no byte stays outside Latin-1.
_TO_LATIN_1 = dict.fromkeys(range(256), 0xFFFD) | {
    ord(character): byte for character, byte in BYTE_OF_CHARACTER.items()
}
# SentencePiece's tokens are plain text, but for a space, and for a byte that stands alone.
SPACE_PIECE = "\u2581"
BYTE_OF_PIECE = {f"<0x{byte:02X}>": byte for byte in range(256)}


def piece_bytes(piece: str) -> bytes:
    if piece in BYTE_OF_PIECE:
        return bytes([BYTE_OF_PIECE[piece]])
    return piece.replace(SPACE_PIECE, " ").encode()


def spelt_bytes(spelling: str) -> bytes:
    try:
        return spelling.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode()


class AddedToken(Struct, frozen=True):
    """A token that the model's maker added. It is matched whole, before BPE."""

    id: int
    text: str
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenBytes:
    """The bytes of each id. Those of an id that the vocabulary lacks are empty."""

    def __init__(
        self, tokens: list[str], added: list[AddedToken], byte_fallback: bool = False
    ) -> None:
        self._bytes = piece_bytes if byte_fallback else spelt_bytes
        self._tokens, self._added = tokens, {token.id: token.text.encode() for token in added}

    @classmethod
    def of_json(cls, vocabulary_json: bytes) -> Self:
        found = msgspec.json.decode(vocabulary_json, type=_WithoutMerges)
        return cls(found.tokens, found.added, found.byte_fallback)

    def __getitem__(self, id: int) -> bytes:
        if id in self._added:
            return self._added[id]
        return self._bytes(self._tokens[id]) if id < len(self._tokens) else b""


class _WithoutMerges(Struct):
    tokens: list[str]
    added: list[AddedToken] = []
    byte_fallback: bool = False


class Vocabulary(Struct, frozen=True):
    tokens: list[str]  # by id; empty for an id without text
    merges: list[tuple[str, str]]
    added: list[AddedToken] = []
    normalisers: list[Normaliser] = []
    add_prefix_space: bool = False
    # A bundle of version 1 has none of the rest.
    # A tokenizer.json without its tokens and merges, if it splits text otherwise than GPT-2's.
    # It then takes the place of `normalisers` and `add_prefix_space`.
    pipeline: dict[str, Any] | None = None
    leading_ids: list[int] = []  # what the model's tool puts before every text
    trailing_ids: list[int] = []  # and after it
    more_end_ids: list[int] = []  # these end a text, as the shape's `end_id` does
    stop_strings: list[str] = []  # as the model declares them
    turn_marker: str = ""  # what follows each turn, if the model is for dialogue
    # A bundle of version 2 has none of the rest.
    byte_fallback: bool = False  # The tokens are SentencePiece's, not GPT-2's spelling of bytes.
    strips_space: bool = False  # Decoding takes one space from the start of a text.
    special_ids: list[int] = []  # These added tokens are a chat's structure, and not its text.
    named_tokens: dict[str, str] = {}  # A chat template may use these, such as `bos_token`.
    chat_template: str = ""  # It is in Jinja.
    chat_sampling: dict[str, float] = {}  # These are the defaults for a chat.

    @property
    def is_plain(self) -> bool:
        """Its tokens and merges say all that there is to say, as GPT-2's do."""
        return self == Vocabulary(self.tokens, self.merges)

    @property
    def end_strings(self) -> tuple[str, ...]:
        """A model that was given its end marker as ordinary text also writes it so."""
        whole = any(token.text == END_OF_TEXT for token in self.added)
        spelt = not whole and END_OF_TEXT in reversed(self.tokens)
        return (*self.stop_strings, *[END_OF_TEXT] * spelt)

    def identity(self) -> dict[str, Any]:
        """What a fingerprint covers. This may never change, or every fingerprint would."""
        return {
            "tokens": self.tokens,
            "merges": self.merges,
            "added": [token for token in self.added if token.text != END_OF_TEXT],
            "normalisers": self.normalisers,
            "add_prefix_space": self.add_prefix_space,
        }
