"""Every setting, declared once. Each is a flag and a `GPT2RUN_*` variable."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from gpt2run.backend.native.instruction_sets import KernelsName
from gpt2run.console.wording import counted, excerpt
from gpt2run.errors import UserError
from gpt2run.host.folders import expand_home
from gpt2run.host.machine import on_cloud_run
from gpt2run.host.variables import PREFIX, check_unknown_variables
from gpt2run.models.precision import Wanted

log = logging.getLogger(__name__)

# What `public_limits` stands for. Cloud Run does not say when a visitor leaves, so only the
# deadline ends abandoned work.
PUBLIC_LIMITS = {"rate_limit": "20000/hour", "deadline_ms": 30_000}
PUBLIC_LENGTH = 200  # A template's own `length` may be more.
# With a batch, this is below Cloud Run's default concurrency of 80, so overload reaches the gate.
CLOUD_RUN_QUEUE = 48
SHORTEST_LINK_KEY = 24
_NAME = r"\w[\w.-]*"
# What gets pasted along with a key. Each would otherwise become a key that anyone can guess.
_NOT_KEYS = {
    r"(?i)^bearer$|^authorization:": "the word Bearer or a header's name",
    r"^(#|//|;|--$)|;$": "a comment or a semicolon",
    r"^[\"'`\u2018-\u201f]|[\"'`\u2018-\u201f]$": "quotes",
    r"^\$[({]|^\$[A-Z_]+$|^%\w+%$": "a variable that was not expanded",
    r"^[(\[{<].*[)\]}>]$|^[(\[{<][A-Za-z]*$": "brackets",
    r"(?i)^\w*keys?=[^=]|:$|^[\W_]+$": "a label or stray punctuation",
}


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gpt2run"


class Also(NamedTuple):
    """Where a setting applies besides `serve`: these commands, and `load` for `gpt2run.load`."""

    places: str


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, extra="forbid", validate_default=True
    )

    model: Annotated[tuple[str, ...], Also("load generate doctor")] = Field(
        (),
        description="A checkpoint folder, archive, bundle, `gs://` URL or hub name. For several, "
        "repeat it as `NAME=SOURCE` (in the variable, with commas); the first is the default. By "
        "default `model/` if it holds anything, else `openai-community/gpt2`.",
    )
    models_dir: Annotated[str | None, Also("load")] = Field(
        None, description="A folder or `gs://` prefix with a folder or an archive for each model."
    )
    weights_cache: Annotated[ByteSize | None, Also("load deploy")] = Field(
        None,
        description="Memory for loaded models when there are several, as `400MB` or `10GiB`. By "
        "default what the memory limit leaves.",
    )
    template: Annotated[Path | None, Also("load generate doctor deploy")] = Field(
        None, description="A prompt template for every model, or a folder of `NAME.toml` files."
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(
        8080, ge=0, le=65535, description="The port to listen on. `PORT` is honoured too."
    )
    workers: Annotated[int, Also("doctor deploy")] = Field(
        1, ge=1, le=64, description="HTTP processes. They share one model."
    )
    device: Annotated[Literal["auto", "cpu", "gpu"], Also("load generate doctor finetune")] = Field(
        "auto", description="`gpu` refuses to start without one."
    )
    precision: Annotated[Wanted, Also("load generate doctor deploy finetune")] = Field(
        "auto",
        description="`auto` is a bundle's own precision; otherwise float16 on a GPU, and int8 on "
        "a CPU where it can run and keeps the model's quality.",
    )
    kernels: Annotated[Literal["auto", KernelsName], Also("load generate doctor finetune")] = Field(
        "auto", description="The instruction set for int8. `auto` takes the fastest."
    )
    xla: Annotated[bool | None, Also("load")] = Field(
        None, description="Compile the float path with XLA. By default only on a GPU."
    )
    prefix_cache: Annotated[bool | None, Also("load")] = Field(
        None, description="Reuse the KV cache of a prompt's start. On by default, and int8 only."
    )
    speculation: Annotated[bool | None, Also("load")] = Field(
        None, description="Guess tokens ahead from the text so far. By default on with int8."
    )
    threads: Annotated[int | None, Also("load generate doctor finetune")] = Field(
        None, ge=1, le=256, description="Compute threads. By default the CPU quota, up to 16."
    )
    max_batch: Annotated[int | None, Also("load doctor deploy")] = Field(
        None,
        ge=1,
        le=1024,
        description="Sequences running at once. By default 16, or with floats as many as fit.",
    )
    context_length: Annotated[int | None, Also("load generate doctor deploy")] = Field(
        None,
        ge=16,
        le=2**20,
        description="The most tokens in a prompt and its new text together. By default the "
        "model's own context, or as much of it as memory holds.",
    )
    memory_limit: Annotated[ByteSize | None, Also("load doctor")] = Field(
        None,
        ge=2**20,
        description="The memory that the server may use, as `512MiB`. By default its cgroup's "
        "limit, or else the machine's memory.",
    )
    max_queue: Annotated[int, Also("load deploy")] = Field(
        64,
        ge=0,
        le=512,
        description="Sequences waiting. Past that, requests get 429. On Cloud Run the default is "
        f"{CLOUD_RUN_QUEUE}.",
    )
    deadline_ms: Annotated[int | None, Also("load deploy")] = Field(
        None,
        ge=0,
        description="The most time that any request may take, or 0 for no limit. By default a "
        "request with no deadline of its own gets 120 s, or more if it is long.",
    )
    max_length: Annotated[int | None, Also("load deploy")] = Field(
        None, ge=1, description="The most new tokens in a text. Longer requests are shortened."
    )
    api_keys: tuple[str, ...] = Field(
        (), repr=False, description="Bearer keys, comma-separated. By default none is needed."
    )
    allowed_origins: Annotated[tuple[str, ...], Also("deploy")] = Field(
        (),
        description="Origins whose pages may call the server, comma-separated, as "
        "`https://example.com`, or `*`. By default local pages on loopback, and otherwise any.",
    )
    link_key: str | None = Field(
        None,
        repr=False,
        description="The secret that signs items' links, which open for as long as it stays the "
        "same. By default one is made in `~/.local/share/gpt2run`, except on a platform.",
    )
    rate_limit: Annotated[str | None, Also("deploy")] = Field(
        None,
        description="Tokens for each key, or else each client address, as `20000/hour` or "
        "`2000/minute;50000/day`.",
    )
    rate_limit_store: str | None = Field(
        None,
        repr=False,
        description="A Redis URL, as `redis://10.0.0.3:6379`, that makes the rate limit hold "
        "across instances. By default each instance counts for itself.",
    )
    public_limits: bool | None = Field(
        None,
        description="Give `--rate-limit`, `--max-length` and `--deadline-ms` a public demo's "
        "values where they are not set. By default on only on Cloud Run without keys.",
    )
    trusted_proxies: Annotated[int, Also("deploy")] = Field(
        default_factory=lambda: 1 if on_cloud_run() else 0,
        ge=0,
        le=16,
        description="Proxies that add to `X-Forwarded-For` on the way here. By default 1 on "
        "Cloud Run, and otherwise 0.",
    )
    required_rules: str | None = Field(
        None,
        description="What the templates forbade when `gpt2run deploy` last ran, as it wrote it. A "
        "model whose template forbids less is not served.",
    )
    gpu_memory: Annotated[ByteSize | None, Also("load doctor")] = Field(
        None, ge=2**20, description="GPU memory to take, as `5GiB`. By default all but 1,840 MiB."
    )
    cache_dir: Annotated[Path, Also("load generate doctor deploy prepare finetune")] = Field(
        default_factory=_default_cache_dir,
        description="Where compiled kernels and converted models are kept. By default "
        "`~/.cache/gpt2run`.",
    )
    drain_s: Annotated[float, Also("deploy")] = Field(
        6, ge=0, le=3600, description="Seconds that generations get to finish after SIGTERM."
    )
    stall_s: Annotated[float, Also("deploy")] = Field(
        60, ge=2, description="Seconds without a step, while work waits, before the server exits."
    )
    log_format: Annotated[Literal["auto", "json", "text"], Also("load")] = Field(
        "auto", description="`auto` is JSON on Cloud Run and Kubernetes, and text elsewhere."
    )
    log_prompts: Annotated[bool, Also("deploy")] = Field(
        False,
        description="Put callers' own words in the log: the start of each prompt, and the "
        "links of items that hold such words.",
    )

    def for_serving(self) -> "Settings":
        """Cloud Run does not tell a server whether strangers may call it, so it assumes so."""
        is_public = self.public_limits
        if is_public is None:
            is_public = on_cloud_run() and not self.api_keys
        limits = PUBLIC_LIMITS if is_public else {}
        unset = {name: value for name, value in limits.items() if getattr(self, name) is None}
        if on_cloud_run() and "max_queue" not in self.model_fields_set:
            unset["max_queue"] = CLOUD_RUN_QUEUE
        return self.model_copy(update=unset | {"public_limits": is_public})

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: ValidationInfo) -> Any:
        """Sizes as Kubernetes writes them, choices in any letter case, and `~` in paths."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        kinds = (annotation, *get_args(annotation))
        if not isinstance(value, str):
            return value
        if ByteSize in kinds:
            size = re.fullmatch(r"(\d*\.?\d+) *([kmgt]i?)?b?", value.strip().lower())
            if not size:  # pydantic would read as far as it could, and drop the rest
                raise ValueError("should be a number without commas and a unit, as 1500MB or 4Gi")
            return f"{size[1]}{size[2] or ''}b"
        if Literal in map(get_origin, kinds):
            return value.strip().lower()
        return expand_home(value) if Path in kinds else value

    @field_validator("model", mode="before")
    @classmethod
    def _sources(cls, value: Any) -> Any:
        """Only a comma before `NAME=` separates, since a path may hold commas too."""
        return re.split(rf"\s*,\s*(?={_NAME}=)", value) if isinstance(value, str) else value

    @field_validator("api_keys", "allowed_origins", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        items = (value if isinstance(value, str) else ",".join(value)).replace(",", " ").split()
        if value != () and not items:  # A blank secret must not open the server.
            raise ValueError("should hold at least one value, or not be set at all")
        return items

    @field_validator("api_keys")
    @classmethod
    def _only_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        for pattern, found in _NOT_KEYS.items():
            if any(re.search(pattern, key) for key in keys):
                raise ValueError(f"should hold only the keys, with commas between; found {found}")
        if not all(map(str.isprintable, keys)):
            raise ValueError("should hold only the keys; found an invisible character")
        return tuple(dict.fromkeys(keys))

    @field_validator("allowed_origins")
    @classmethod
    def _origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """As a browser sends them: lower case, with no slash and no default port."""
        if "*" in origins:
            return ("*",)
        origins = tuple(origin.lower().rstrip("/") for origin in origins)
        if not all(re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*?#]+|null", each) for each in origins):
            raise ValueError("should be a scheme and a host, as https://example.com")
        return tuple(re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", o) for o in origins)

    @field_validator("link_key")
    @classmethod
    def _long_key(cls, key: str | None) -> str | None:
        if key is not None and not (len(key := key.strip()) >= SHORTEST_LINK_KEY and key.isascii()):
            raise ValueError(
                f"should have at least {SHORTEST_LINK_KEY} ASCII characters; make one with "
                "`openssl rand -hex 32`"
            )
        return key

    @field_validator("rate_limit")
    @classmethod
    def _rate(cls, rate: str | None) -> str | None:
        if rate is not None:
            from limits import parse_many

            try:
                parse_many(rate)
            except ValueError:
                raise ValueError("should be tokens and a period, as 20000/hour") from None
        return rate

    @field_validator("rate_limit_store")
    @classmethod
    def _store(cls, url: str | None, known: ValidationInfo) -> str | None:
        if url is None:
            return None
        if not re.fullmatch(r"(rediss?|redis\+unix)://\S+", url := url.strip()):
            raise ValueError("should be a Redis URL, as redis://10.0.0.3:6379")
        if not known.data.get("rate_limit"):
            raise ValueError("has nothing to count without --rate-limit")
        return url

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return expand_home(path).absolute()


def settings_for(place: str) -> tuple[str, ...]:
    return tuple(
        name
        for name, field in Settings.model_fields.items()
        if any(isinstance(each, Also) and place in each.places.split() for each in field.metadata)
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return PREFIX + name.upper()


def load_settings(**flags: Any) -> Settings:
    """Flags that are not None win over variables, and `GPT2RUN_PORT` over `PORT`."""
    # pydantic-settings would do this, and add a twentieth to the start.
    variables = {name.upper(): value for name, value in os.environ.items() if value}
    # An empty variable counts as unset, unless it was meant to lock the server.
    locks = {name: os.environ.get(variable(name)) for name in ("api_keys", "allowed_origins")}
    # Kubernetes sets GPT2RUN_PORT to a tcp:// link when a Service is named gpt2run.
    if variables.get(variable("port"), "tcp://").startswith("tcp://"):
        variables[variable("port")] = os.environ.get("PORT", "")
    given = {name: value for name, value in locks.items() if value is not None} | {
        name: value for name in Settings.model_fields if (value := variables.get(variable(name)))
    }
    given |= {name: value for name, value in flags.items() if value is not None}
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        message = problem["msg"].removeprefix("Value error, ")
        got = "" if not Settings.model_fields[name].repr else f"; got {excerpt(problem['input'])}"
        raise UserError(f"{flag(name)} ({variable(name)}): {message}{got}") from None
    check_unknown_variables(Settings.model_fields, has_keys=bool(settings.api_keys))
    return settings


def log_access(settings: Settings) -> None:
    """A count that surprises its reader shows that the keys were split wrongly, or are absent."""
    if settings.api_keys:
        log.info("Requests need a key; the server has %s", counted(len(settings.api_keys), "key"))
    else:
        log.info("Requests need no key")
    if settings.public_limits:
        log.info(
            "Anyone may be calling, so each client gets %s tokens and a text %s. "
            "--no-public-limits lifts these limits.",
            settings.rate_limit,
            settings.max_length or PUBLIC_LENGTH,
        )
