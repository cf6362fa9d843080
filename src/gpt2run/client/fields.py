"""The types of request fields that the dialects share, and validation into a clear error."""

import json
import math
import reprlib
import secrets
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    create_model,
)

from gpt2run.client.errors import ApiError
from gpt2run.console.wording import excerpt
from gpt2run.sampling import SAMPLING_FIELDS, SamplingField
from gpt2run.text.template import FieldError, Filled, Template

# Tokenizing blocks a worker, and this much takes about ten milliseconds at worst.
MOST_PROMPT_CHARACTERS = 100_000
MOST_CHARACTERS_IN_ALL = 3 * MOST_PROMPT_CHARACTERS  # of a request's prompts or messages
MOST_STOP_CHARACTERS = 256
MOST_SAMPLES = 128
MOST_STOPS = 32
MOST_BAD_WORDS, MOST_BAD_WORD_CHARACTERS = 2000, 2**16
MOST_BIASES = 1024
MOST_LOGPROBS = 20
MOST_SCHEMA_CHARACTERS, MOST_SCHEMA_DEPTH = 2**15, 64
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


def _few_characters(words: list[str]) -> list[str]:
    if sum(map(len, words)) > MOST_BAD_WORD_CHARACTERS:
        raise ValueError(f"may have at most {MOST_BAD_WORD_CHARACTERS} characters in all")
    return words


def _random_if_unset(seed: int) -> int:
    return secrets.randbits(31) if seed == -1 else seed


IS_NUMBER = BeforeValidator(_not_a_flag)
IS_COUNT = BeforeValidator(_whole_part)
IS_TEXT = BeforeValidator(_whole_characters)

Count = Annotated[int, Field(ge=0, le=2**20), IS_NUMBER]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS), IS_NUMBER]
SEVERAL = Field(min_length=1, max_length=MOST_SAMPLES, fail_fast=True)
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


class ModelFields(Fields):
    model: Annotated[str, Field(max_length=256), IS_TEXT] = Field(
        "", description="One of /v1/models. A server with one model answers to any name."
    )


class DeadlineFields(ModelFields):
    deadline_ms: Annotated[int, Field(ge=1, le=86_400_000), IS_COUNT] | None = Field(
        None, description="Refuse at once unless the whole reply can be ready this soon."
    )

    @property
    def deadline_s(self) -> float | None:
        return self.deadline_ms and self.deadline_ms / 1000


def _sampling_field(declared: SamplingField) -> Any:
    most = declared.most if declared.most < math.inf else None
    field = Field(declared.default, ge=declared.least, le=most, description=declared.description)
    return Annotated[declared.kind, field, IS_COUNT if declared.kind is int else IS_NUMBER]


if TYPE_CHECKING:
    SamplingFields = DeadlineFields
else:
    _fields = {name: _sampling_field(declared) for name, declared in SAMPLING_FIELDS.items()}
    SamplingFields = create_model("SamplingFields", __base__=DeadlineFields, **_fields)


class CommonFields(SamplingFields):
    """The fields of every dialect."""

    default_sampling: ClassVar[dict[str, float]] = {}  # These differ from those of `Sampling`.

    stream: bool = Field(False, description="Reply with server-sent events.")
    seed: Annotated[
        int, Field(ge=-(2**63), lt=2**64), IS_NUMBER, AfterValidator(_random_if_unset)
    ] = Field(
        default_factory=lambda: _random_if_unset(-1),
        description="The same request and seed give the same text. By default, or if -1, random.",
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100), IS_NUMBER]] = Field(
        {}, max_length=MOST_BIASES, description="Added to the logits, by token id."
    )
    stop: Annotated[list[StopString], Field(max_length=MOST_STOPS, fail_fast=True), IS_LIST] = (
        Field([], description="The text ends before the first of these.")
    )
    context_shift: bool = Field(False, description="Let the oldest text leave a full context.")
    memory: Prompt = Field("", description="Text that stays at the start of the context.")
    finish_sentence: bool = Field(False, description="After the length, go on to a sentence's end.")
    bad_words: Annotated[
        list[StopString],
        Field(max_length=MOST_BAD_WORDS, fail_fast=True),
        IS_LIST,
        AfterValidator(_few_characters),
    ] = Field([], description="Words or phrases that never appear. `*` stands for any letters.")
    regex: Annotated[str, Field(max_length=MOST_REGEX_CHARACTERS), IS_TEXT] = Field(
        "", description="The new text matches it. Its named groups come back as `fields`."
    )
    response_format: dict[str, Any] | None = Field(
        None, description="A JSON schema for the new text, in OpenAI's form."
    )

    def sampling(self) -> dict[str, float]:
        """The sampling fields that were given."""
        return {
            name: getattr(self, name) for name in SAMPLING_FIELDS.keys() & self.model_fields_set
        }

    def pattern(self) -> tuple[str, str]:
        """A regular expression, or a JSON schema. `response_format` may be in TGI's form too."""
        wanted = self.response_format or {"type": "text"}
        if (kind := wanted.get("type")) == "text":
            return self.regex, ""
        if self.regex:
            raise ApiError("regex: cannot be given together with response_format", "regex")
        given = next(
            (wanted[key] for key in ("json_schema", "schema", "value") if key in wanted), None
        )
        if kind == "regex":
            return CommonFields.parse({"regex": given or []}).regex, ""
        try:
            if kind not in ("json", "json_object", "json_schema"):
                raise ValueError("its type should be json_schema, json_object, regex or text")
            schema = json.loads(given) if isinstance(given, str) else given
            if "json_schema" in wanted or (kind == "json_schema" and "schema" in (schema or {})):
                schema = schema.get("schema") if isinstance(schema, dict) else None
            return "", _schema_text(
                {"type": "object"} if schema is None and kind == "json_object" else schema
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(f"response_format: {error}", "response_format") from None


def _schema_text(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise ValueError('should be as {"type": "json_schema", "json_schema": {"schema": {...}}}')
    text = _whole_characters(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    if len(text) > MOST_SCHEMA_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and may have {MOST_SCHEMA_CHARACTERS}")
    level: list[Any] = [schema]
    for _ in range(MOST_SCHEMA_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in nested for each in values if isinstance(each, dict | list)]
    if level:
        raise ValueError(f"it may be nested at most {MOST_SCHEMA_DEPTH} deep")
    return str(text)


def require_few_characters(param: str, texts: Iterable[str]) -> None:
    """They count as a tokenizer may expand them, which is up to eighteen times for one sign."""
    size = 0
    for text in texts:
        for at in range(0, len(text), 2**13):
            size += len(unicodedata.normalize("NFKC", text[at : at + 2**13]))
            if size > MOST_CHARACTERS_IN_ALL:
                message = f"may have at most {MOST_CHARACTERS_IN_ALL} characters in all"
                raise ApiError(f"{param}: {message}, with ligatures spelt out", param)


def require_known_ids(param: str, token_ids: list[int], n_vocab: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < n_vocab:
        wrong = min(token_ids) if min(token_ids) < 0 else max(token_ids)
        raise ApiError(
            f"{param}: token ids go from 0 to {n_vocab - 1}; got {excerpt(wrong)}", param
        )


def template_values(template: Template, prefix: str, fields: Mapping[str, Any]) -> dict[str, str]:
    values = {"prefix": prefix}
    for name in template.fields.keys() - values.keys():
        value = fields.get(name)
        text = str(value) if type(value) in (int, float) else value
        try:
            values[name] = _TemplateValue.parse({"value": text}).value
        except ApiError as error:
            raise ApiError(name + str(error).removeprefix("value"), name) from None
    return values


def fill_template(template: Template, prefix: str | None, fields: Mapping[str, Any]) -> Filled:
    """A chat has no prefix."""
    values = template_values(template, prefix or "", fields)
    try:
        return template.fill(values, without_prefix=prefix is None)
    except FieldError as error:
        raise ApiError(str(error), error.name) from None


class _TemplateValue(Fields):
    value: Annotated[str, Field(max_length=MOST_PROMPT_CHARACTERS // 10), IS_TEXT] = ""
