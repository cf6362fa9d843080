"""The types of request fields that the dialects share, and validation into a clear error."""

import math
import reprlib
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
)

from gpt2run.client.errors import ApiError
from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.text.template import FieldError, Filled, Template

# Tokenizing blocks a worker, and this much takes about ten milliseconds at worst.
MOST_PROMPT_CHARACTERS = 100_000
MOST_CHARACTERS_IN_ALL = 3 * MOST_PROMPT_CHARACTERS  # of a request's prompts or messages
MOST_STOP_CHARACTERS = 256
MOST_SAMPLES = 128
MOST_STOPS = 32
MOST_BAD_WORDS = 2000
MOST_REGEX_CHARACTERS = 4096

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxlist = 2, 60, 4


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole_part(value: Any) -> Any:
    """gpt-2-cloud-run took `int()` of a number, and sliders send fractions."""
    return int(value) if isinstance(value, float) and math.isfinite(value) else _not_a_flag(value)


def _whole_characters(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"should be valid Unicode, but character {error.start} is half a surrogate pair "
                "or not UTF-8"
            ) from None
    return value


def _random_if_unset(seed: int) -> int:
    return secrets.randbits(31) if seed == -1 else seed


IS_NUMBER = BeforeValidator(_not_a_flag)
IS_COUNT = BeforeValidator(_whole_part)
IS_TEXT = BeforeValidator(_whole_characters)

Temperature = Annotated[float, Field(ge=0, le=100, description="0 is greedy."), IS_NUMBER]
Share = Annotated[float, Field(ge=0, le=1), IS_NUMBER]
Samples = Annotated[int, Field(ge=1, le=MOST_SAMPLES), IS_NUMBER]
Prompt = Annotated[str, Field(max_length=MOST_PROMPT_CHARACTERS), IS_TEXT]
StopString = Annotated[str, Field(max_length=MOST_STOP_CHARACTERS), IS_TEXT]
TokenIds = Annotated[list[StrictInt], Field(max_length=2**16, fail_fast=True)]
IS_LIST = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value,
    json_schema_input_type=StopString | list[StopString],
)


class Fields(BaseModel):
    """Unknown fields are ignored, and null or an empty string means the default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        known = {name: fields.get(name) for name in cls.model_fields}
        try:
            return cls(**{name: value for name, value in known.items() if value not in (None, "")})
        except ValidationError as error:
            # Of a union's errors, the one that got furthest is about the form that was meant.
            problem = max(
                error.errors(), key=lambda e: (not e["type"].endswith("_type"), len(e["loc"]))
            )
            name, value = str(problem["loc"][0]), problem["input"]
            rule = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            got = f"{len(value)}" if problem["type"].endswith("too_long") else _brief.repr(value)
            if problem["type"] == "missing":
                raise ApiError(f"{name}: is required", name) from None
            raise ApiError(f"{name}: {rule[0].lower()}{rule[1:]}; got {got}", name) from None


F = TypeVar("F", bound=Fields)


class ModelFields(Fields):
    model: Annotated[str, Field(max_length=256), IS_TEXT] = Field(
        "", description="One of /v1/models. A server with one model answers to any name."
    )


# What a template may not name a field of its own. This never grows, or a template that was valid
# would stop being so: under a template that has a field of a later name, that field wins.
RESERVED_FIELDS = frozenset(
    (
        *("best_of", "deadline_ms", "echo", "frequency_penalty", "ignore_eos", "include_prefix"),
        *("length", "logit_bias", "logprobs", "max_tokens", "min_p", "min_tokens", "model", "n"),
        *("nsamples", "presence_penalty", "prompt", "repetition_penalty", "seed", "stop", "stream"),
        *("stream_options", "suffix", "temperature", "top_k", "top_p", "truncate", "user"),
    )
)


def require_own_names(template: Template, source: object) -> None:
    if taken := template.fields.keys() & RESERVED_FIELDS:
        raise UserError(f"{source}: {min(taken)} is a request field; pick another name")


class DeadlineFields(ModelFields):
    deadline_ms: Annotated[int, Field(ge=1, le=86_400_000), IS_COUNT] | None = Field(
        None, description="Refuse at once unless the whole reply can be ready this soon."
    )

    @property
    def deadline_s(self) -> float | None:
        return self.deadline_ms and self.deadline_ms / 1000


class GenerationFields(DeadlineFields):
    stream: bool = Field(False, description="Reply with server-sent events.")
    seed: Annotated[
        int, Field(ge=-(2**63), lt=2**64), IS_NUMBER, AfterValidator(_random_if_unset)
    ] = Field(
        default_factory=lambda: _random_if_unset(-1),
        description="The same request and seed give the same text. By default, or if -1, random.",
    )
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), IS_NUMBER] = Field(
        1.0, description="Above 1, tokens that have appeared become less likely."
    )
    min_p: Share = Field(0, description="Drop tokens below this share of the likeliest.")
    stop: Annotated[list[StopString], Field(max_length=MOST_STOPS, fail_fast=True), IS_LIST] = (
        Field([], description="The text ends before the first of these.")
    )
    context_shift: bool = Field(False, description="Let the oldest text leave a full context.")
    memory: Prompt = Field("", description="Text that stays at the start of the context.")
    finish_sentence: bool = Field(False, description="After the length, go on to a sentence's end.")
    bad_words: Annotated[
        list[StopString], Field(max_length=MOST_BAD_WORDS, fail_fast=True), IS_LIST
    ] = Field([], description="Words or phrases that never appear. `*` stands for any letters.")
    regex: Annotated[str, Field(max_length=MOST_REGEX_CHARACTERS), IS_TEXT] = Field(
        "", description="The new text matches it. Its named groups come back as `fields`."
    )
    response_format: dict[str, Any] | None = Field(
        None, description="A JSON schema for the new text, in OpenAI's form."
    )
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=64), IS_COUNT] = Field(
        0, description="No run of this many tokens comes twice. 0 is off."
    )


def parse_under(template: Template | None, kind: type[F], fields: Mapping[str, Any]) -> F:
    """The request's own fields, which are those that the template does not take."""
    taken = template.fields.keys() - {"prefix"} if template else ()
    return kind.parse({name: value for name, value in fields.items() if name not in taken})


def require_few_characters(param: str, texts: Iterable[str]) -> None:
    if (size := sum(map(len, texts))) > MOST_CHARACTERS_IN_ALL:
        message = f"{param}: at most {MOST_CHARACTERS_IN_ALL} characters in all; got {size}"
        raise ApiError(message, param)


def require_known_ids(param: str, token_ids: list[int], n_vocab: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < n_vocab:
        wrong = min(token_ids) if min(token_ids) < 0 else max(token_ids)
        raise ApiError(
            f"{param}: token ids go from 0 to {n_vocab - 1}; got {excerpt(wrong)}", param
        )


def fill_template(template: Template, prefix: str, fields: Mapping[str, Any]) -> Filled:
    values = {"prefix": prefix}
    for name in template.fields.keys() - values.keys():
        value = fields.get(name)
        text = str(value) if type(value) in (int, float) else value
        try:
            values[name] = _TemplateValue.parse({"value": text}).value
        except ApiError as error:
            raise ApiError(name + str(error).removeprefix("value"), name) from None
    try:
        return template.fill(values)
    except FieldError as error:
        raise ApiError(str(error), error.name) from None


class _TemplateValue(Fields):
    value: Annotated[str, Field(max_length=MOST_PROMPT_CHARACTERS // 10), IS_TEXT] = ""
