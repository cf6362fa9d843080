"""Hugging Face's dialect, in the forms of TGI and of the old hosted API."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpt2run.client.errors import ApiError
from gpt2run.client.generation import Generation, Piece, Token
from gpt2run.client.request import Prompt, Request
from gpt2run.dialects.base import Dialect, Json, read
from gpt2run.dialects.hugging_face_request import Dialogue, TextGenerationRequest, flattened
from gpt2run.engine.types import Job
from gpt2run.sampling import Sampling

TGI_NEW_TOKENS = 100
HOSTED_NEW_TOKENS, HOSTED_TOP_K = 50, 50
_NAMES = {
    "prompt": "inputs",
    "length": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "echo": "decoder_input_details",
    "logprobs": "details",
}


class TextGeneration(Dialect):
    """TGI's `/generate`."""

    stream_end = ""  # TGI sends none, and its older clients would read one as JSON.
    lists_one_result = has_hosted_defaults = False

    def parse(self, fields: Json) -> Request:
        asked = self._asked = read(TextGenerationRequest, flattened(fields))
        inputs, hosted = asked.inputs, self.has_hosted_defaults
        is_dialogue = isinstance(inputs, Dialogue)
        prompts: list[Prompt] = [inputs] if isinstance(inputs, str) else []
        if not isinstance(inputs, str):
            prompts += [inputs.conversation()] if isinstance(inputs, Dialogue) else inputs
        if asked.stream and (asked.num_return_sequences > 1 or isinstance(inputs, list)):
            raise ApiError("stream: needs one input and one sequence", "stream")
        if asked.stream and asked.decoder_input_details:
            raise ApiError("decoder_input_details: cannot stream", "decoder_input_details")
        sampling, defaults = asked.sampling(), {"top_k": HOSTED_TOP_K} if hosted else {}
        if asked.do_sample is False if hosted else not (asked.do_sample or _shapes(sampling)):
            sampling.pop("temperature", None)
            defaults = {"temperature": 0}
        full_text = hosted if asked.return_full_text is None else asked.return_full_text
        scored = asked.details or asked.decoder_input_details or asked.top_n_tokens
        usual_length = HOSTED_NEW_TOKENS if hosted else TGI_NEW_TOKENS
        return Request(
            common=asked,
            values=self.values,
            prompts=prompts,
            last_tokens=asked.truncate,
            samples=asked.num_return_sequences,
            length=asked.max_new_tokens,
            default_length=max(usual_length, asked.min_new_tokens),
            total_length=asked.max_length,
            when_too_long="refuse" if asked.max_new_tokens and not is_dialogue else "shorten",
            min_tokens=asked.min_new_tokens,
            sampling=sampling,
            default_sampling=defaults,
            keeps_stop=not is_dialogue,
            echo=full_text and not is_dialogue,
            trim="spaces" if is_dialogue else "nothing",
            top_logprobs=asked.top_n_tokens if scored else None,
            score_prompt=asked.decoder_input_details,
            names=_NAMES,
        )

    def reply(self, generation: Generation) -> Json | Iterator[Any]:
        job, wholes, inputs = generation.job, generation.whole(), self._asked.inputs

        def results(start: int) -> Iterator[Json]:
            return (self._result(whole, job) for whole in wholes[start : start + job.samples])

        if isinstance(inputs, list):
            return map(results, range(0, job.size, job.samples))
        if job.samples > 1 or (self.lists_one_result and isinstance(inputs, str)):
            return results(0)
        return next(results(0))

    def events(self, generation: Generation) -> Iterator[Iterable[Json]]:
        """An event for each token. The last one also has the whole text."""
        job, whole, count = generation.job, Piece(0), 0
        waiting: list[Token] = []  # The latest token may turn out to be the last.
        for pieces in generation:
            for piece in pieces:
                whole.extend(piece)
                waiting += piece.tokens(self.model)
            if whole.finish and not waiting:  # Every event needs a token.
                waiting.append(Token(self.model.card.end_id, "", b"", None))
            ready, waiting = (waiting, []) if whole.finish else (waiting[:-1], waiting[-1:])
            events = [self._event(token, at, job) for at, token in enumerate(ready, count + 1)]
            count += len(ready)
            if whole.finish:
                events[-1] |= self._result(whole, job)
            yield events

    @staticmethod
    def error(failure: ApiError) -> tuple[int, Mapping[str, Any]]:
        kind = {400: "validation", 429: "overloaded"}.get(failure.status, "generation")
        body = {"error": str(failure), "error_type": kind, "code": failure.code}
        return 422 if failure.status == 400 else failure.status, body

    def _event(self, token: Token, number: int, job: Job) -> Json:
        event = {"index": number, "token": self._token(token)}
        if self._asked.top_n_tokens and token.score:
            event["top_tokens"] = self._top_tokens(token, job)
        return event | {"generated_text": None, "details": None}

    def _result(self, whole: Piece, job: Job) -> Json:
        asked, result = self._asked, Json(generated_text=whole.text)
        if isinstance(asked.inputs, Dialogue):
            result["conversation"] = asked.inputs.with_answer(whole.text)
        if whole.end.fields is not None:
            result["fields"] = whole.end.fields
        if whole.link:
            result["link"] = whole.link
        reason = "length"  # Clients refuse any reason that TGI does not have.
        if whole.finish == "stop":
            reason = "stop_sequence" if whole.end.stop else "eos_token"
        elif whole.finish != "length":
            result["finish_cause"] = whole.finish
        if not (asked.details or asked.decoder_input_details):
            return result
        tokens, prompt = whole.tokens(self.model), job.prompts[whole.index // job.samples]
        details = Json(finish_reason=reason, generated_tokens=len(tokens), seed=job.sampling.seed)
        if asked.stream:
            return result | {"details": details | {"input_length": len(prompt)}}
        logprobs = (
            [None, *(each.logprob for each in whole.prompt_scores)] if job.score_prompt else []
        )
        details["prefill"] = [
            {"id": id, "text": self.model.tokenizer.token_text(id), "logprob": logprob}
            for id, logprob in zip(prompt, logprobs, strict=False)
        ]
        details["tokens"] = list(map(self._token, tokens))
        if asked.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(token, job) for token in tokens]
        return result | {"details": details}

    def _token(self, token: Token) -> Json:
        """One that was cut short goes by the id of what is left, or its id would tell the rest."""
        tokenizer, token_id = self.model.tokenizer, token.id
        if token.text and token.data != tokenizer.token_bytes(token_id):
            [token_id, *_] = tokenizer.encode(token.text, False) or [token_id]
        return self._described(token_id, token.text, token.score.logprob if token.score else None)

    def _top_tokens(self, token: Token, job: Job) -> list[Json]:
        return [
            self._token(token)
            if id == token.id
            else self._described(
                id, self.model.alternative(id, job).decode(errors="replace"), score
            )
            for id, score in (token.score.top if token.score else ())
        ]

    def _described(self, id: int, text: str, logprob: float | None) -> Json:
        return {
            "id": id,
            "text": text,
            "logprob": logprob,
            "special": id in self.model.card.end_ids,
        }


class ListedTextGeneration(TextGeneration):
    """TGI's `/`."""

    lists_one_result = True


class HostedApi(ListedTextGeneration):
    has_hosted_defaults = True


def _shapes(sampling: Mapping[str, float]) -> bool:
    """TGI samples when a field shapes the distribution, whatever `do_sample` says."""
    return Sampling(**sampling).filters != Sampling().filters  # type: ignore[arg-type]
