"""The models that a service is to hold, vetted as its server will vet them."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from gpt2run.client.served_models import public_length
from gpt2run.constraints.rules import OwnerRules, vet_template
from gpt2run.models.bundle.reader import Bundle, BundleManifest
from gpt2run.prepare import prepare
from gpt2run.settings import Settings
from gpt2run.text.least_rate import require_rate_for_an_item
from gpt2run.text.restrictions import Record, required_of
from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Contents:
    """By model, the default first. They are empty for an image that is not described."""

    bundles: dict[str, BundleManifest] = field(default_factory=dict)
    rules: dict[str, OwnerRules] = field(default_factory=dict)
    in_buckets: dict[str, str] = field(default_factory=dict)  # The service downloads these itself.
    download_bytes: int = 0

    @property
    def fingerprint(self) -> str | None:
        return next((bundle.fingerprint for bundle in self.bundles.values()), None)

    @property
    def record(self) -> Record:
        return {name: rules.restrictions for name, rules in self.rules.items()}


def prepare_contents(
    folder: Path,
    sources: dict[str, str],
    settings: Settings,
    gpu: bool,
    given: Mapping[str | None, Template],
    required: Record,
    downloaded: bool = False,
) -> Contents:
    """Writes a bundle into `folder` for each source.

    A model must keep the rules that are `required` of it, unless it is `given` a template.
    """
    bundles, rules = {}, {}
    for name, source in sources.items():
        bundles[name] = prepare(source, folder / name, settings, gpu)
        is_told = name in given or None in given
        with closing(Bundle(folder / name)) as bundle:
            kept = [] if is_told else required_of(name, sources, required)
            rules[name] = vet_template(name, bundle, given, kept)
            if settings.rate_limit and (template := rules[name].template):
                n_ctx = min(bundle.shape.n_ctx, settings.context_length or bundle.shape.n_ctx)
                length = settings.max_length or public_length(template)
                require_rate_for_an_item(
                    settings.rate_limit, template, Tokenizer(bundle.vocabulary), n_ctx, length
                )
    if not downloaded:
        return Contents(bundles, rules)
    return Contents(bundles, rules, sources, sum(f.stat().st_size for f in folder.glob("*/*")))
