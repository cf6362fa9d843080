"""Refuses a rate limit under which the button on a visitors' page could never work."""

from gpt2run.errors import UserError
from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer


def require_rate_for_an_item(
    rates: str | None, template: Template | None, tokenizer: Tokenizer, n_ctx: int, length: int
) -> None:
    """`length` is the new tokens that the button gets if the template names fewer or none."""
    if not (rates and template and template.site.live):
        return
    from limits import parse_many

    rules = template.fields.items()
    longest = {name: max([rule.default, *rule.allowed], key=len) for name, rule in rules}
    prompt = tokenizer.encode(template.prompt.format_map({"prefix": ""} | longest))
    cost = min(max(1, len(prompt)) + min(length, template.length or length), n_ctx - 1)
    if cost > (least := min(parse_many(rates), key=lambda rate: rate.amount)).amount:
        raise UserError(
            f"one item may take {cost} tokens, and --rate-limit is {least}, so no visitor could "
            "make one. Raise the limit, or give the template a shorter `length`."
        )
