"""The configuration: frozen, and checked once when it is loaded. Each field is a key of the TOML file."""

import math
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from supervisor.core.quantities import GIB, MIB, Duration, Size

Positive = Annotated[int, Meta(gt=0)]
GpuIndex = Annotated[int, Meta(ge=0)]
Text = Annotated[str, Meta(min_length=1)]

PORT = "${PORT}"
ANY_ANSWER = "none"
"""As `health`: the server is ready once it answers at all."""
PROFILE_ARGS = "${PROFILE_ARGS}"
PROCESS_KEYS = (
    "kind", "command", "env", "cwd", "stop_command", "health", "url", "api_key", "gpus", "group",
    "keep_cache", "stall", "min_context", "min_ubatch", "offload", "fallbacks",
)  # fmt: skip
"""A change to one of these keys of a unit needs a new process. Any other takes effect at once."""


class ServerSpec(Struct, frozen=True):
    listen: str = "127.0.0.1:8080"
    socket: Text | None = None
    state_dir: Text | None = None
    api_keys: tuple[Text, ...] = ()
    admin_keys: tuple[Text, ...] = ()
    allow_open: bool = False
    allowed_origins: tuple[Text, ...] = ()
    allowed_hosts: tuple[Text, ...] = ()
    tls_cert: Text | None = None
    tls_key: Text | None = None
    cache_dir: Text | None = None
    cache_size: Size | None = None
    cache_writes: Size = 100 * GIB
    models_dir: tuple[Text, ...] = ()
    default_model: Text | None = None
    list_aliases: bool = False
    keep_alive: Duration = 15.0
    history_age: Duration = 90 * 86400.0
    history_size: Size = 512 * MIB
    max_body: Size = 64 * MIB
    max_buffered: Size = 512 * MIB
    max_wait: Duration = 30.0
    queue_timeout: Duration = 600.0

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.admin_keys)


class GpuSpec(Struct, frozen=True):
    headroom: Size = 512 * MIB
    sizes: tuple[Size, ...] = ()
    yield_to: tuple[Text, ...] = ()


class Fallback(Struct, frozen=True):
    name: Text
    args: tuple[str, ...]


class Params(Struct, frozen=True):
    default: dict[str, Any] = {}
    set: dict[str, Any] = {}
    strip: tuple[str, ...] = ()


class CapabilitiesSpec(Struct, frozen=True):
    """What the model list says of a unit, in place of what its files say."""

    input: tuple[Text, ...] | None = None
    output: tuple[Text, ...] | None = None
    tools: bool | None = None
    thinking: bool | None = None
    embedding: bool | None = None


class UnitSpec(Struct, frozen=True):
    name: str
    kind: str = "llama"
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: Text | None = None
    stop_command: tuple[str, ...] = ()
    health: str | None = None
    aliases: tuple[Text, ...] = ()
    listen: str | None = None
    url: Text | None = None
    api_key: Text | None = None
    model: Text | None = None
    title: str = ""
    description: str = ""
    unlisted: bool = False
    capabilities: CapabilitiesSpec | None = None
    metadata: dict[str, Any] = {}

    idle: Duration = 300.0
    preload: bool = False
    pinned: bool = False
    priority: int = 0
    max_requests: Positive = 512
    parallel: Positive | None = None

    gpus: tuple[GpuIndex, ...] | None = None
    memory: Size | None = None
    group: Text | None = None

    keep_cache: bool = True
    save_after: Duration = 10.0
    stall: Duration | None = None
    start_timeout: Duration | None = None

    max_tokens: Positive | None = None
    deadline: Duration | None = None
    loop_guard: bool = False
    params: Params | None = None
    alias_params: dict[Text, Params] = {}

    min_context: Positive | None = None
    min_ubatch: Positive = 128
    offload: bool = True
    fallbacks: tuple[Fallback, ...] | None = None

    @property
    def exclusions(self) -> set[str]:
        """The unit's group and fixed address. Units that share either never run together."""
        exclusions = {self.group} if self.group else set()
        if self.command and self.url and PORT not in self.url:
            exclusions.add(urlsplit(self.url).netloc.replace("localhost", "127.0.0.1"))
        return exclusions

    @property
    def has_stream_guard(self) -> bool:
        return self.loop_guard or self.deadline not in (None, math.inf)


class PoolSpec(Struct, frozen=True):
    name: str
    units: tuple[Text, ...] = ()
    """Each a unit's name, or one of its aliases, whose `alias_params` then apply."""
    prefer: Literal["first", "loaded"] = "first"
    priority: Literal["low", "normal", "high"] = "normal"


class NotifySpec(Struct, frozen=True):
    command: tuple[str, ...]
    on: tuple[Text, ...] = ("failed", "reduced", "recovered")


class Config(Struct, frozen=True):
    units: dict[str, UnitSpec]
    server: ServerSpec = ServerSpec()
    gpu: GpuSpec = GpuSpec()
    notify: tuple[NotifySpec, ...] = ()
    pools: dict[str, PoolSpec] = {}
    defaults: dict[str, Any] = {}
    """The keys that a unit from `models_dir` starts with."""
    notes: tuple[str, ...] = ()
    """What the owner should know of `models_dir`, such as why a file gave no unit."""
    standalone_unit: str | None = None
    """In the no-config form, the one unit: it answers to every model name and every path."""
    more_addresses: tuple[str, ...] = ()
    """In the no-config form, where else to listen, for a --host that lists several."""
