"""The request and the reply of gpt-2-cloud-run's API, for `/generate` and `gpt2run generate`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gpt2run.client.fields import (
    IS_COUNT,
    GenerationFields,
    Prompt,
    Samples,
    Share,
    StopString,
    Temperature,
    fill_template,
)
from gpt2run.client.generation import Generation, Listed, Order, Piece, Usage
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import Job, Sampling
from gpt2run.text.template import Template

Json = dict[str, Any]


class GenerateRequest(GenerationFields):
    prefix: Prompt = Field("", description="The text to continue.")
    length: Annotated[int, Field(ge=0), IS_COUNT] = Field(
        1023, description="New tokens, lowered to what the window has room for."
    )
    temperature: Temperature = 0.7
    top_k: Annotated[int, Field(ge=0), IS_COUNT] = Field(
        0, description="Keep the k likeliest tokens. 0 is off."
    )
    top_p: Share = Field(
        0, description="Keep the likeliest tokens up to this mass. 0 is off; above 0, top_k is off."
    )
    truncate: StopString = Field("", description="The text ends before this string.")
    include_prefix: bool = Field(True, description="Start the text with the prefix.")
    nsamples: Samples = Field(1, description="Texts to write. If given, the reply has `texts`.")


class Summary(TypedDict):
    finish_reason: str
    seed: int
    usage: Usage
    finish_reasons: NotRequired[list[str]]
    prefix_tokens_dropped: NotRequired[int]


class GenerateReply(Summary):
    text: str
    texts: NotRequired[Listed[str]]


@dataclass(frozen=True)
class GenerateExchange:
    order: Order
    opening: str  # what each text starts with
    dropped: int
    lists_texts: bool

    def reply(self, generation: Generation) -> GenerateReply:
        wholes = generation.whole()

        def text(whole: Piece) -> str:
            return (self.opening + whole.text).lstrip("\n")

        summary = self._summary(generation, [whole.finish or "" for whole in wholes])
        if self.lists_texts:
            return {"text": text(wholes[0]), "texts": map(text, wholes), **summary}
        return {"text": text(wholes[0]), **summary}  # type: ignore[typeddict-item]

    def events(self, generation: Generation) -> Iterator[list[Json]]:
        """Each sample's pieces join to its text in `reply`. The last event is the summary."""
        samples, opening = range(self.order.job.size), self.opening.lstrip("\n")
        begun = [bool(opening) for _ in samples]
        reasons = ["" for _ in samples]
        yield [{"index": index, "text": opening} for index in samples if opening]
        for pieces in generation:
            events = []
            for piece in pieces:
                reasons[piece.index] = piece.finish or ""
                if text := piece.text if begun[piece.index] else piece.text.lstrip("\n"):
                    begun[piece.index] = True
                    events.append({"index": piece.index, "text": text})
            yield events
        yield [{"index": 0, "text": "", **self._summary(generation, reasons)}]

    def _summary(self, generation: Generation, reasons: list[str]) -> Summary:
        summary: Summary = {
            "finish_reason": reasons[0],
            "seed": self.order.job.sampling.seed,
            "usage": generation.usage(),
        }
        if self.lists_texts:
            summary["finish_reasons"] = reasons
        if self.dropped:
            summary["prefix_tokens_dropped"] = self.dropped
        return summary


def exchange_for(
    asked: GenerateRequest, fields: Mapping[str, Any], model: ServedModel
) -> GenerateExchange:
    card, template = model.card, model.template or Template()
    prompt, opening = fill_template(template, asked.prefix, fields)
    prefix_ids = model.tokenizer.encode(prompt)
    length, dropped = fit_context(len(prefix_ids), model.capped(asked.length), card.n_ctx)
    sampling = Sampling(
        temperature=asked.temperature,
        top_k=0 if asked.top_p else min(asked.top_k, card.n_vocab),
        top_p=asked.top_p or 1.0,
        repetition_penalty=asked.repetition_penalty,
        seed=asked.seed,
    )
    job = Job([prefix_ids[dropped:] or [card.end_id]], length, sampling, asked.nsamples)
    stops = [stop for stop in (asked.truncate, template.end) if stop]
    return GenerateExchange(
        Order(model, job, stops, template.cut, len(opening) * asked.include_prefix),
        opening if asked.include_prefix else "",
        dropped,
        lists_texts="nsamples" in asked.model_fields_set,
    )


def fit_context(prefix_tokens: int, length: int, n_ctx: int) -> tuple[int, int]:
    """The new tokens to make, and the tokens to drop from the start of the prefix."""
    room = n_ctx - 1 - prefix_tokens
    if room > 0:
        return min(length, room), 0
    length = min(length, n_ctx // 2 - 1)
    return length, length - room
