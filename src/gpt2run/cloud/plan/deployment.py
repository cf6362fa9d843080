"""The chosen option as a manifest, or as the commands that deploy it."""

import json
import math
import shlex
from dataclasses import dataclass, replace

import yaml

from gpt2run.cloud.plan.quotes import Quote
from gpt2run.cloud.service import knative, node_pool, presets
from gpt2run.cloud.service.spec import REQUEST_TIMEOUT_S, Manifest, ServiceSpec
from gpt2run.console.wording import rate
from gpt2run.engine.admission.gate import DEFAULT_DEADLINE_S
from gpt2run.errors import UserError
from gpt2run.settings import flag

CLUSTER = "gpt2run"  # as deploy/gke.sh names it
DEADLINE_OVER_P95 = 2.5


@dataclass(frozen=True)
class Names:
    service: str = "gpt2run"
    image: str = "IMAGE"
    account: str = "ACCOUNT"
    zone: str = "ZONE"


def service_of(quote: Quote, names: Names) -> ServiceSpec:
    offer = quote.offer
    assert quote.nodes
    settings = dict(offer.service.settings)
    if offer.precision == "float32":
        settings["precision"] = offer.precision
    # The server would turn away requests that a long target allows for.
    deadline_ms = math.ceil(1000 * min(REQUEST_TIMEOUT_S, DEADLINE_OVER_P95 * quote.p95.high))
    if deadline_ms > 1000 * DEFAULT_DEADLINE_S:
        settings["deadline_ms"] = str(deadline_ms)
    return replace(
        offer.service,
        name=names.service,
        image=names.image,
        max_instances=quote.nodes * offer.containers,
        scale_at=quote.scale_at,
        settings=settings,
        billing="request" if offer.billing == "request" else "instance",
    )


def deploy_words(quote: Quote, source: str, names: Names) -> list[str] | None:
    """The `gpt2run deploy` command that makes this very service. None on GKE."""
    if quote.offer.billing == "node":
        return None
    service, usual = service_of(quote, names), Names()
    options: dict[str, object] = {"cpu": service.cpu, "max-instances": service.max_instances}
    if service.max_batch != _usual_batch(quote):
        options["max-batch"] = service.max_batch
    if service.scale_at:
        options["scale-at"] = f"{service.scale_at:g}"
    words = ["gpt2run", "deploy", f"./{source}" if source.startswith("-") else source]
    words += [f"--{name}={value}" for name, value in options.items()]
    words.append("--gpu" if service.gpu else f"--billing={service.billing}")
    words += [f"{flag(name)}={value}" for name, value in service.settings.items()]
    for name, value, default in (
        ("region", quote.market.prices.region, quote.market.shipped_region),
        ("service", names.service, usual.service),
        ("image", names.image, usual.image),
        ("account", names.account, usual.account),
    ):
        if value != default:
            words.append(f"--{name}={value}")
    return words


def _usual_batch(quote: Quote) -> int:
    return (presets.L4 if quote.offer.service.gpu else presets.CPU_124M).max_batch


def manifest(quote: Quote, names: Names) -> Manifest:
    if quote.offer.billing != "node":
        raise UserError(
            "Cloud Run is deployed with `gpt2run deploy`, since a manifest would drop a service's "
            "keys. Give --commands for that command, or --only gke for a Knative manifest."
        )
    return knative.manifest(service_of(quote, names))


def manifest_text(quote: Quote, source: str, names: Names) -> str:
    return _heading(quote, names) + yaml.safe_dump(manifest(quote, names), sort_keys=False)


def commands_text(quote: Quote, source: str, names: Names) -> str:
    if words := deploy_words(quote, source, names):
        return f"{_heading(quote, names)}{_shell([*words, '--yes'])}\n"
    lines = [_shell(words) for words in cluster_commands(quote, names)]
    # No line of this YAML can be END alone: all but its top keys are indented.
    data = yaml.safe_dump(manifest(quote, names), sort_keys=False)
    lines.append(f"kubectl apply --filename - <<'END'\n{data}END")
    return _heading(quote, names) + "set -e\n" + "\n".join(lines) + "\n"


def cluster_commands(quote: Quote, names: Names) -> list[list[str]]:
    """These prepare a cluster for the manifest."""
    offer, service = quote.offer, service_of(quote, names)
    gpu = service.gpu
    assert gpu
    options = {
        "cluster": CLUSTER,
        "location": names.zone,
        "service-account": names.account,
        "max-nodes": quote.nodes,
    }
    pool = f"{service.name[:18].rstrip('-')}-{offer.kind}{'-spot' * gpu.spot}"
    create = ["gcloud", "container", "node-pools", "create", pool]
    create += [f"--{name}={value}" for name, value in options.items()]
    create += node_pool.flags(gpu, offer.machine)
    connect = ["gcloud", "container", "clusters", "get-credentials", CLUSTER]
    features = ["nodeselector", *["hostipc"] * (gpu.sharing == "mps")]
    patch = json.dumps({"data": {f"kubernetes.podspec-{name}": "enabled" for name in features}})
    enable = ["kubectl", "patch", "configmap/config-features", "--namespace=knative-serving"]
    return [
        create,
        [*connect, f"--location={names.zone}"],
        [*enable, "--type=merge", f"--patch={patch}"],
    ]


def _heading(quote: Quote, names: Names) -> str:
    heading = f"# From `gpt2run plan`: {quote.offer.kind}, for {rate(quote.demand.rps)}.\n"
    if quote.offer.billing != "node":
        return f"{heading}# See docs/deploy.md.\n"
    given = (names.image, names.account, names.zone)
    blanks = ", ".join(name for name in ("IMAGE", "ACCOUNT", "ZONE") if name in given)
    fill = f" Fill in {blanks} where shown." if blanks else ""
    return f"{heading}# It takes the gpu image.{fill} See docs/reference/gke.md.\n"


def _shell(words: list[str]) -> str:
    first = next(index for index, word in enumerate(words) if word.startswith("--"))
    return " \\\n  ".join([shlex.join(words[:first]), *map(shlex.quote, words[first:])])
