"""The one function that turns a request into a job, within the limits of its model and template."""

import functools
import string

from gpt2run.client.context import Context, contexts_of
from gpt2run.client.errors import ApiError
from gpt2run.client.fields import require_known_ids
from gpt2run.client.request import Conversation, Request
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import Job, TextOptions, Trim, common_length
from gpt2run.sampling import SAMPLING_FIELDS, Sampling
from gpt2run.text.chat import Chat
from gpt2run.text.template import Bounds, Template
from gpt2run.text.tokenizer import Tokenizer

MOST_CONTEXTS = 4  # With context shift, a text has at most this many, unless --max-length is set.
SENTENCE_TOKENS = 64  # finish_sentence may add this many.
MOST_SCORES = 2**18  # A reply has sequences * scored tokens * (logprobs + 1) of them.
LONGEST_SCORED_REPLY = 1024  # A worker sets memory aside for a chat's scores.
TEMPLATE_TEMPERATURE = 0.7  # This applies under a [sampling] table that does not name one.


def build_job(
    request: Request, model: ServedModel, client: str = "", arrived_at: float | None = None
) -> Job:
    common, card, template = request.common, model.card, model.template or Template()
    _refuse_what_the_template_decides(request, model)
    if request.score_prompt and (common.memory or common.context_shift):
        raise _invalid(request, "echo", "with scores, it cannot go with memory or context_shift")
    if request.score_prompt and request.top_logprobs and common.bad_words:
        problem = "with alternatives, it cannot go with bad_words, since they would not be checked"
        raise _invalid(request, "echo", problem)
    regex, schema = common.pattern()
    has_pattern = bool(regex or schema or template.pattern)
    stop_at_end = has_pattern or (request.stop_at_end_token and not request.ignore_eos)

    wanted = _wanted_length(request, model)
    contexts = contexts_of(request, model, wanted)
    length, dropped = _fit(request, contexts, wanted, card.n_ctx)
    prompts = [c.without(n) or [card.end_id] for c, n in zip(contexts, dropped, strict=True)]
    sentence_from = 0
    if common.finish_sentence and length and not has_pattern:
        sentence_from, length = length, model.capped(length + SENTENCE_TOKENS)
        if not common.context_shift:
            length = min(length, card.n_ctx - max(map(len, prompts)))
    open_ended = request.length is None and isinstance(request.prompts[0], Conversation)
    if open_ended and request.top_logprobs is not None:
        scores = request.samples * (request.top_logprobs + 1)
        length = min(length, LONGEST_SCORED_REPLY, MOST_SCORES // scores)
    _require_few_scores(request, prompts, length)

    stops, markers = _endings(request, model, has_pattern, stop_at_end)
    fixed, spared = _own_tokens(model.tokenizer, template.prompt, tuple(template.own_text))
    require_known_ids("logit_bias", list(common.logit_bias), card.n_vocab)
    sampling = Sampling(
        **_sampling(request, template, card.n_vocab),  # type: ignore[arg-type]
        logit_bias=common.logit_bias,
        seed=common.seed,
        spared=[*spared, *card.end_ids] if model.template else [],
    )
    openings = [each.opening for each in contexts]
    trim: Trim = "nothing" if has_pattern and request.trim == "spaces" else request.trim
    begins_a_text = all(tuple(each.token_ids) == model.tokenizer.leading_ids for each in contexts)
    if begins_a_text and model.tokenizer.strips_space and trim != "spaces" and not has_pattern:
        trim = "first_space"
    if request.echo and trim == "newlines":
        openings = [opening.lstrip("\n") for opening in openings]
    text = TextOptions(
        *(openings, request.echo, trim, stops, request.keeps_stop, markers),
        *(regex, schema, common.bad_words, sentence_from),
    )
    return Job(
        *(prompts, length, sampling, request.samples, stop_at_end, request.min_tokens),
        *(request.top_logprobs, request.score_prompt, common.stream, text, common.context_shift),
        keep_tokens=min(each.head for each in contexts) if common.context_shift else 0,
        dropped_tokens=dropped[0],
        shared_tokens=min(common_length(fixed, prompt, len(fixed)) for prompt in prompts),
        model=card.name,
        client=client,
        arrived_at=arrived_at,
        deadline_s=common.deadline_s,
        open_ended=open_ended,
    )


def _invalid(request: Request, field: str, problem: str) -> ApiError:
    return ApiError(f"{request.name(field)}: {problem}", request.name(field))


def _refuse_what_the_template_decides(request: Request, model: ServedModel) -> None:
    if not model.template:
        return
    common, (regex, schema) = request.common, request.common.pattern()
    given: dict[str, object] = {"memory": common.memory, "regex": regex, "response_format": schema}
    if model.template.sampling is not None:
        given |= {"logit_bias": common.logit_bias, "min_tokens": request.min_tokens}
        given |= {"ignore_eos": request.ignore_eos}
    for name, value in given.items():
        if value:
            raise _invalid(request, name, "this model's template does not allow it")
    if request.score_prompt:
        raise _invalid(request, "echo", "with scores, it would show this model's hidden prompt")


def _sampling(request: Request, template: Template, n_vocab: int) -> dict[str, float]:
    values = {**request.default_sampling, **request.sampling}
    if template.sampling is not None:
        values = {"temperature": TEMPLATE_TEMPERATURE}
        for name, rule in template.sampling.items():
            values[name] = _clamped(request, name, rule) if isinstance(rule, Bounds) else rule
        for name, value in request.sampling.items():
            usual = SAMPLING_FIELDS[name].default
            asks_nothing = value in (usual, values.get(name), request.default_sampling.get(name))
            if not asks_nothing and not isinstance(template.sampling.get(name), Bounds):
                fixed = values.get(name, usual)
                raise _invalid(request, name, f"this model's template fixes it at {fixed:g}")
        values["top_p"] = values.get("top_p") or 1.0
    values["top_k"] = max(0, min(values.get("top_k", 0), n_vocab))
    return {name: SAMPLING_FIELDS[name].kind(value) for name, value in values.items()}


def _clamped(request: Request, name: str, bounds: Bounds) -> float:
    value = request.sampling.get(name, bounds.default)
    if value <= 0 and name in ("top_k", "top_p"):  # That turns it off, which is the loosest.
        value = 2**20 if name == "top_k" else 1
    value = value if bounds.min is None else max(value, bounds.min)
    return value if bounds.max is None else min(value, bounds.max)


def _wanted_length(request: Request, model: ServedModel) -> int:
    """The new tokens, within the server's and the template's limits."""
    length = request.length
    if length is None:
        of_template = model.template.length if model.template else None
        length = request.total_length or of_template or request.default_length
    if request.min_tokens > length:
        problem = f"may be at most {request.name('length')} ({length}); got {request.min_tokens}"
        raise _invalid(request, "min_tokens", problem)
    if request.common.context_shift and not model.max_length:
        length = min(length, MOST_CONTEXTS * model.card.n_ctx)
    return model.capped(length)


def _fit(
    request: Request, contexts: list[Context], length: int, n_ctx: int
) -> tuple[int, list[int]]:
    """The new tokens that there is room for, and the tokens to drop from each prompt."""
    longest = max(len(each.token_ids) or 1 for each in contexts)
    if request.length is None and request.total_length:
        length = max(1, min(length, request.total_length - longest))
    if request.common.context_shift:
        return length, [each.shifted(n_ctx) for each in contexts]
    if request.when_too_long == "cut_the_prompt":
        [context] = contexts
        length, dropped = context.fit(length, n_ctx)
        return length, [dropped]
    if request.when_too_long == "shorten":
        length = min(length, max(1, n_ctx - longest))
    if longest + length <= n_ctx:
        return length, [0] * len(contexts)
    param = request.name("length")
    message = (
        f"the prompt has {longest} tokens and {param} is {length}, but together they may be at "
        f"most {n_ctx}"
    )
    if isinstance(request.prompts[0], Conversation):
        param = request.name("prompt")
        message = (
            f"{param}: the system text and the last turn take {longest} tokens, and may take at "
            f"most {n_ctx - 1}"
        )
    raise ApiError(message, param, "context_length_exceeded")


def _require_few_scores(request: Request, prompts: list[list[int]], length: int) -> None:
    if request.top_logprobs is not None:
        tokens = length * len(prompts) + (sum(map(len, prompts)) if request.score_prompt else 0)
        if (scores := request.samples * tokens * (request.top_logprobs + 1)) > MOST_SCORES:
            problem = f"a reply may hold at most {MOST_SCORES} scores; this asks for {scores}"
            raise _invalid(request, "logprobs", problem)


def _endings(
    request: Request, model: ServedModel, has_pattern: bool, stop_at_end: bool
) -> tuple[list[str], list[str]]:
    """The caller's stop strings, and the markers."""
    stops = [*request.stops, *request.common.stop]
    markers = [model.template.end] if model.template else []
    if stop_at_end:
        markers += model.tokenizer.end_strings
    if isinstance(request.prompts[0], Conversation) and isinstance(chat := model.chat, Chat):
        # A pattern decides where line breaks go. A speaker's name may also begin an ordinary word.
        for end in chat.stops:
            if end.strip() or not has_pattern:
                (stops if end[0].isalnum() or end[0].isspace() else markers).append(end)
    return list(filter(None, stops)), list(dict.fromkeys(filter(None, markers)))


@functools.lru_cache(4)
def _own_tokens(
    tokenizer: Tokenizer, prompt: str, own_text: tuple[str, ...]
) -> tuple[list[int], set[int]]:
    """Those of a template's fixed start, and all those of its own text."""
    start = next(iter(string.Formatter().parse(prompt)), ("",))[0]
    texts = [*own_text, *(f".{text}" for text in own_text if text.startswith("<"))]
    return tokenizer.encode(start), {id for text in texts for id in tokenizer.encode(text, False)}
