"""gpt-2-cloud-run's API, which `/generate`, `gpt2run generate` and `gpt2run.load` speak."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gpt2run.client.fields import IS_COUNT, CommonFields, Prompt, Samples, StopString
from gpt2run.client.generation import Generation, Piece, Usage
from gpt2run.client.request import Request
from gpt2run.dialects.base import Dialect, Json, Listed, read

LENGTH = 1023


class GenerateRequest(CommonFields):
    default_sampling: ClassVar = {"temperature": 0.7}

    prefix: Prompt = Field("", description="The text to continue.")
    prompt: Prompt = Field("", description="Another name for `prefix`.")
    length: Annotated[int, Field(ge=0), IS_COUNT] = Field(
        LENGTH, description="New tokens, lowered to what the context has room for."
    )
    truncate: StopString = Field("", description="The text ends before this string.")
    include_prefix: bool = Field(True, description="Start the text with the prefix.")
    nsamples: Samples = Field(1, description="Texts to write. If given, the reply has `texts`.")


class Summary(TypedDict):
    finish_reason: str
    seed: int
    usage: Usage
    finish_reasons: NotRequired[list[str]]
    fields: NotRequired[dict[str, str]]
    all_fields: NotRequired[list[dict[str, str] | None]]
    link: NotRequired[str]
    links: NotRequired[list[str | None]]
    prefix_tokens_dropped: NotRequired[int]


class GenerateReply(Summary):
    text: str
    texts: NotRequired[Listed[str]]


class Generate(Dialect):
    def parse(self, fields: Json) -> Request:
        asked = read(GenerateRequest, fields)
        self._lists_texts = "nsamples" in asked.model_fields_set
        sampling = asked.sampling()
        if sampling.get("top_p") == 0:  # As in gpt-2-simple, 0 is off, and more turns top_k off.
            sampling["top_p"] = 1
        elif "top_p" in sampling:
            sampling.pop("top_k", None)
        return Request(
            common=asked,
            values=self.values,
            prompts=[asked.prefix or asked.prompt],
            samples=asked.nsamples,
            length=asked.length if "length" in asked.model_fields_set else None,
            default_length=LENGTH,
            when_too_long="cut_the_prompt",
            stop_at_end_token=False,
            sampling=sampling,
            default_sampling=asked.default_sampling,
            stops=[asked.truncate],
            echo=asked.include_prefix,
            trim="nothing" if asked.context_shift or asked.regex else "newlines",
            names={"prompt": "prefix"},
        )

    def reply(self, generation: Generation) -> GenerateReply:
        wholes = generation.whole()
        summary = self.summary(generation, wholes)
        if self._lists_texts:
            return {"text": wholes[0].text, "texts": (whole.text for whole in wholes), **summary}
        return {"text": wholes[0].text, **summary}  # type: ignore[typeddict-item]

    def events(self, generation: Generation) -> Iterator[list[Json]]:
        """Each sample's pieces join to its text in `reply`. The last event is the summary."""
        ends = [Piece(index) for index in range(generation.job.size)]
        for pieces in generation:
            for piece in pieces:
                ends[piece.index] = piece
            yield [{"index": piece.index, "text": text} for piece in pieces if (text := piece.text)]
        yield [{"index": 0, "text": "", **self.summary(generation, ends)}]

    def summary(self, generation: Generation, ends: list[Piece]) -> Summary:
        reasons, all_fields = [p.finish or "" for p in ends], [p.end.fields for p in ends]
        summary: Summary = {
            "finish_reason": reasons[0],
            "seed": generation.job.sampling.seed,
            "usage": generation.usage(),
        }
        if self._lists_texts:
            summary["finish_reasons"] = reasons
        if all_fields[0] is not None:
            summary["fields"] = all_fields[0]
        if self._lists_texts and any(all_fields):
            summary["all_fields"] = all_fields
        if link := ends[0].link:
            summary["link"] = link
        if self._lists_texts and any(piece.link for piece in ends):
            summary["links"] = [piece.link for piece in ends]
        if generation.job.dropped_tokens:
            summary["prefix_tokens_dropped"] = generation.job.dropped_tokens
        return summary
