"""What the runtime needs to know about a kind of server. The defaults suit any command with a port."""

import math
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from supervisor.core.crash import Crash
from supervisor.core.events import Event
from supervisor.core.profile import Observed, Profile, Traits
from supervisor.core.spec import ANY_ANSWER, PORT, PROFILE_ARGS, UnitSpec
from supervisor.engines.cache_keeper import CacheKeeper
from supervisor.engines.launcher import find_program, subcommand_at
from supervisor.engines.log import Log, PlainLog
from supervisor.host.cache_dir import CacheDir
from supervisor.host.gpu.visible import VISIBLE_DEVICES, names_gpu, visible_gpus
from supervisor.host.process import Command
from supervisor.host.stamps import fingerprint, stamps
from supervisor.host.systemd import PRIVATE_VARIABLES
from supervisor.host.upstream import Upstream, fresh_port

OBSERVATION_PATHS = ("/health", "/metrics", "/v1/models")
PAGE_ASSETS = (".css", ".js", ".ico", ".map", ".svg", ".woff2")
NO_DEBUGGER = Path(__file__).with_name("no_debugger")
"""Holds a `gdb` that lets a ggml program log why it aborts, and debugs nothing."""


class Access(Enum):
    """What a request means for the unit that it goes to."""

    WORK = auto()
    VISIT = auto()
    """May start the unit if there is room, but is not work."""
    LOOK = auto()
    """Reaches only a unit that is running, and leaves no trace."""
    FORBIDDEN = auto()


class Continues(Enum):
    """Which half-written answers a server can be asked to go on with."""

    NEVER = auto()
    PLAIN_TEXT = auto()
    ANY_TEXT = auto()
    """Also after reasoning, and with tools on offer."""


@dataclass(frozen=True)
class Plan:
    """How to start a server, reach it and read it."""

    command: Command
    address: Path | str
    log: Log
    key: str | None = None
    cache_keeper: CacheKeeper = field(default_factory=CacheKeeper)


@dataclass(frozen=True)
class Objection:
    """What a reply really says, when the server's own status or shape hides it."""

    status: int
    message: str
    fault: Crash | None = None
    """Set if the server is to blame, and a new process may answer."""
    is_fatal: bool = False
    """The server must not be asked again, since its next answer may be wrong."""


class Engine:
    """Raises ValueError for a spec that it cannot run."""

    program: str | None = None
    """The server's own program, to which we can add flags if the command runs it directly."""
    health = "/health"
    default_stall = math.inf
    uses_mtp = False
    continues = Continues.NEVER
    answer_limit: int | None = None
    """The tokens that an answer gets if its request sets no limit."""
    tool_paths: tuple[str, ...] = ()
    """Routes that can run commands or reach other hosts, and so are closed to other machines unless there is a key."""
    woken_by: tuple[str, ...] = ()
    """Passive routes that would nevertheless wake the server from a sleep of its own."""
    allows_open_tools = False
    """Its owner has opened those routes to other machines on purpose."""
    has_hidden_key = False
    """The server asks for a key that its command does not show, so clients must go on giving it."""

    def __init__(self, spec: UnitSpec) -> None:
        self.spec = spec
        self.stall = self.default_stall if spec.stall is None else spec.stall
        hidden = {*PRIVATE_VARIABLES, "LLAMA_SUPERVISOR_KEY", "GGML_NO_BACKTRACE"}
        self.env = {name: value for name, value in os.environ.items() if name not in hidden} | spec.env
        if spec.gpus == ():
            self.keep_off_the_gpus()
        at = find_program(spec.command, self.program) if self.program else None
        self.executable = spec.command[at or 0] if spec.command else ""
        """That program as the command names it; for a script or a container, the command's first word."""
        self.subcommand = () if at is None else tuple(filter(None, [subcommand_at(spec.command, at)]))
        self.launcher = () if at is None else (*spec.command[: at + 1], *self.subcommand)
        """The command up to the server's flags; empty for a script or a container."""
        if not (self.takes_our_address or self.mentions(PORT) or spec.url):
            raise ValueError(f"we cannot add flags to this command, so it needs {PORT} for its port, or a url")
        self.traits = Traits(
            adjustable=self.takes_a_profile and bool(spec.fallbacks),
            opaque=not self.launcher,
            gpus=visible_gpus(self.env.get(VISIBLE_DEVICES)),
        )

    @property
    def takes_our_address(self) -> bool:
        return bool(self.launcher)

    @property
    def takes_a_profile(self) -> bool:
        return bool(self.launcher) or self.mentions(PROFILE_ARGS)

    def keep_off_the_gpus(self) -> None:
        """Even with nothing to place there, a CUDA program takes memory on every GPU that it can see."""
        self.env[VISIBLE_DEVICES] = self.spec.env.get(VISIBLE_DEVICES, "")

    def may_use_gpu(self, index: int, uuid: str) -> bool:
        named = self.traits.gpus if self.spec.gpus is None else self.spec.gpus
        return named is None or any(names_gpu(name, index, uuid) for name in named)

    def notes(self) -> list[str]:
        """What the owner should know before relying on this unit."""
        programs = dict.fromkeys((self.spec.command[0], self.executable))
        notes = [f"the program {program} was not found" for program in programs if not self.locate(program)]
        return notes + [f"the file {file} does not exist" for file in self.model_files() if not stamps([file])]

    def overruled(self) -> list[str]:
        """Notes on those of the command's flags whose job a config file's [server] takes over."""
        return []

    def model_files(self) -> list[Path]:
        return []

    def files(self) -> list[Path]:
        """Those whose change makes what was learned of the unit out of date."""
        program = self.locate(self.executable)
        return [*filter(None, [program]), *self.model_files()]

    def flags_fingerprint(self) -> str:
        return fingerprint(self.spec.command, sorted(self.spec.env.items()))[:8]

    def build_fingerprint(self) -> str:
        return fingerprint(stamps(self.files()[:1]))[:8]

    def identity(self) -> str:
        spec = self.spec
        return fingerprint(spec.command, sorted(spec.env.items()), spec.gpus, spec.fallbacks, stamps(self.files()))

    async def plan(self, profile: Profile, socket: Path, cache_dir: CacheDir | None) -> Plan:
        """`socket` is a private path that the server may listen on, and `cache_dir` a place for its caches."""
        return self.on_a_port(self.spec.command, PlainLog(), self.fallback_args(profile))

    async def is_ready(self, upstream: Upstream) -> bool:
        path = self.spec.health or self.health
        status, _ = await upstream.ask("/" if path == ANY_ANSWER else path)
        return status > 0 if path == ANY_ANSWER else 200 <= status < 300

    async def inspect(self, upstream: Upstream, profile: Profile, observed: Observed) -> list[Event]:
        """Ask a server that has just come up what it turned out to be."""
        return []

    def access(self, method: str, path: str) -> Access:
        looks = path in (*OBSERVATION_PATHS, self.spec.health) or path.endswith(PAGE_ASSETS)
        return Access.LOOK if looks and method in ("GET", "HEAD") else Access.WORK

    def objection(self, status: int, body: bytes) -> Objection | None:
        return None

    def reason_to_kill(self, log: Log) -> Crash | None:
        """Set if the log shows that the server lives, but must not go on."""
        return None

    async def resumes_streams(self, upstream: Upstream) -> bool:
        """Whether the bare server would go on with a stream that has an X-Conversation-Id after its client left."""
        return False

    async def work_done(self, upstream: Upstream) -> tuple[object, ...] | None:
        """Counters that change as it works: empty if it says that it has no work, None if it does not say."""
        return None

    def longest_silence(self, observed: Observed) -> float:
        """How long it may compute with no sign of it, over and above `stall`."""
        return 0.0

    async def jobs_left(self, upstream: Upstream) -> int | None:
        """Of an elastic server: the work that it has queued. None if it does not say."""
        return 0

    async def give_memory_back(self, upstream: Upstream) -> None:
        """Of an elastic server: ask it to. It need not listen."""

    def mentions(self, placeholder: str) -> bool:
        return any(placeholder in word for word in (*self.spec.command, *self.spec.env.values()))

    def fallback_args(self, profile: Profile) -> tuple[str, ...]:
        return next((step.args for step in self.spec.fallbacks or () if step.name == profile.fallback), ())

    def on_a_port(self, argv: Sequence[str], log: Log, profile_args: Sequence[str] = ()) -> Plan:
        port = str(fresh_port())

        def fill(word: str) -> str:
            return word.replace(PORT, port).replace(PROFILE_ARGS, shlex.join(profile_args))

        env = self.env | {"PATH": f"{NO_DEBUGGER}{os.pathsep}{self.env.get('PATH', os.defpath)}"}
        command = Command(
            [filled for word in argv for filled in (profile_args if word == PROFILE_ARGS else [fill(word)])],
            {name: fill(value) for name, value in env.items()},
            self.spec.cwd,
            [fill(word) for word in self.spec.stop_command],
        )
        url = self.spec.url if self.spec.url and not self.takes_our_address else f"http://127.0.0.1:{PORT}"
        return Plan(command, fill(url), log, self.spec.api_key)

    def locate(self, program: str) -> Path | None:
        found = shutil.which(self.resolve(program) if os.sep in program else program, path=self.env.get("PATH"))
        return Path(found) if found else None

    def resolve(self, path: str) -> Path:
        return Path(self.spec.cwd or ".", path)
