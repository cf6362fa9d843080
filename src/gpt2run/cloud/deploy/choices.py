"""From what was asked for and what is live, to the service that will be deployed."""

from dataclasses import dataclass, replace

from gpt2run.cloud.deploy.contents import Contents
from gpt2run.cloud.deploy.live import LiveService
from gpt2run.cloud.service import cloud_run, presets
from gpt2run.cloud.service.spec import Billing, ServiceSpec
from gpt2run.errors import UserError
from gpt2run.models.precision import choose_precision
from gpt2run.settings import PUBLIC_LIMITS, Settings

# These stay on this machine, or travel in the image or a secret. Others become variables.
_NOT_VARIABLES = {"template", "precision", "cache_dir", "api_keys"}
# On the service, these would win over what a new image says.
_OF_THE_OLD_MODELS = {"model", "models_dir", "template", "precision"}
PUBLIC_INSTANCES = 1  # Each instance counts the rate limit for itself.


@dataclass(frozen=True)
class Choices:
    """None keeps what the live service has, or for a new one takes the default."""

    name: str
    settings: Settings
    given: frozenset[str]  # the settings that the user set
    image: str | None = None
    public: bool | None = None
    gpu: bool | None = None
    cpu: int | None = None
    memory: int | None = None
    billing: Billing | None = None
    max_instances: int | None = None
    scale_at: float | None = None
    account: str | None = None
    spend_cap: float | None = None
    drop_rules: bool = False

    def uses_gpu(self, live: LiveService) -> bool:
        gpu = live.gpu if self.gpu is None else self.gpu
        if gpu and self.billing == "request":
            raise UserError("a GPU is always billed by instance; leave --billing out")
        if gpu and self.settings.precision == "int8":
            raise UserError("int8 runs on a CPU only; with a GPU leave --precision out")
        return gpu

    def is_public(self, live: LiveService) -> bool:
        return live.is_public if self.public is None else self.public

    def account_for(self, live: LiveService, project: str) -> str:
        ours = cloud_run.account_address(cloud_run.SERVE_ACCOUNT, project or "PROJECT")
        return self.account or live.own_account or ours

    def service(self, live: LiveService, contents: Contents) -> ServiceSpec:
        """Its settings are all that the service will have, but for those in secrets."""
        gpu = self.uses_gpu(live)
        same_kind = live if gpu == live.gpu else LiveService()
        settings = self._settings(live, contents)
        sized = self._sized(same_kind, gpu, contents, int(settings.get("workers", 1)))
        scale_at = self.scale_at
        if str(sized.max_batch) == same_kind.settings.get("max_batch") and not scale_at:
            scale_at = same_kind.scale_at
        elif "max_queue" not in self.given and self._has_usual_queue(live):
            settings.pop("max_queue", None)
        instances = live.max_instances or presets.first_instances(sized)
        if gpu and not live.gpu:
            instances = min(instances, presets.first_instances(sized))
        if self._needs_limits(live) and not self._was_limited(live):
            instances = PUBLIC_INSTANCES
        service = replace(
            sized,
            name=self.name,
            image=self.image or live.image,
            scale_at=scale_at,
            max_instances=self.max_instances or instances,
            billing="instance" if gpu else self.billing or same_kind.billing,
            settings=settings,
        )
        cloud_run.require_possible(service)
        return service

    def _needs_limits(self, live: LiveService) -> bool:
        """So does a service that was opened some other way, unless it has keys."""
        has_keys = live.has_keys or bool(self.settings.api_keys)
        return bool(self.public) or (self.is_public(live) and not has_keys)

    @staticmethod
    def _was_limited(live: LiveService) -> bool:
        """Then its owner has had the chance to choose its instances with strangers in mind."""
        was_open = live.is_public or live.settings.get("public_limits") == "1"
        return was_open and "rate_limit" in live.settings

    def _settings(self, live: LiveService, contents: Contents) -> dict[str, str]:
        outdated = {"threads", "device", "max_batch"}  # They follow from the instance.
        if contents.bundles:
            outdated |= _OF_THE_OLD_MODELS
        if self.settings.api_keys:
            outdated.add("api_keys")
        settings = {name: text for name, text in live.settings.items() if name not in outdated}
        for name in sorted(self.given - _NOT_VARIABLES):
            settings[name] = _text(getattr(self.settings, name))
        # `auto` would turn a harmed int8 bundle down, and convert a bucket's model as it sees fit.
        precision = self.settings.precision
        if precision == "int8" or (contents.in_buckets and precision != "auto"):
            settings["precision"] = precision
        if contents.in_buckets:
            settings["model"] = ",".join(map("=".join, contents.in_buckets.items()))
        if not self._needs_limits(live):
            # A service that is being closed answers strangers for some minutes more.
            return settings if live.is_public else {"public_limits": "0"} | settings
        limits = {name: str(value) for name, value in PUBLIC_LIMITS.items()}
        return limits | settings | {"public_limits": "1"}  # The server works out the length.

    def _sized(self, live: LiveService, gpu: bool, contents: Contents, workers: int) -> ServiceSpec:
        """For the models if they are known. An instance shrinks only when it is told to."""
        batch = self.settings.max_batch or int(live.settings.get("max_batch", 0)) or None
        context = self.settings.context_length or int(live.settings.get("context_length", 0))
        models = [
            (each.shape, choose_precision(self.settings.precision, gpu, each.precision, each.kl))
            for each in contents.bundles.values()
        ]

        def sized(cpu: int | None) -> ServiceSpec:
            if models:
                download = contents.download_bytes
                return presets.sized_for(
                    models, gpu, cpu, batch, workers, download, context or None
                )
            usual = presets.L4 if gpu else presets.CPU_124M
            return replace(usual, cpu=cpu or usual.cpu, max_batch=batch or usual.max_batch)

        service = sized(self.cpu)
        if not self.cpu and live.cpu and (live.cpu > service.cpu or not models):
            service = sized(live.cpu)
        least, most = cloud_run.MEMORY_GIB.get(service.cpu, (1, 32))
        memory = max(least, service.memory_gib, min(most, live.memory_gib or 0))
        return replace(service, memory_gib=self.memory or memory)

    @staticmethod
    def _has_usual_queue(live: LiveService) -> bool:
        """Whether its queue followed from its batch, and so may follow a new one."""
        batch = int(live.settings.get("max_batch", 1))
        usual = replace(presets.CPU_124M, max_batch=batch, scale_at=live.scale_at)
        return live.settings.get("max_queue") == str(usual.max_queue)


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return str(int(value)) if isinstance(value, int) else str(value)
