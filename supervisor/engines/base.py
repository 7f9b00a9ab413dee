"""What the supervisor knows about a kind of server. The defaults are those of `kind = "generic"`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from supervisor.core.crash import Crash
from supervisor.core.events import Event
from supervisor.core.model_facts import ModelFacts
from supervisor.core.profile import Observed, Profile, Traits
from supervisor.core.spec import ANY_ANSWER, PORT, PROFILE_ARGS, UnitSpec
from supervisor.core.unit import Definition
from supervisor.engines.command import ServerCommand
from supervisor.engines.gpu_notes import gpu_notes
from supervisor.engines.log import Log
from supervisor.engines.plan import DryRun, JobQueue, LaunchPlan
from supervisor.host.cache_store import UnitCache
from supervisor.host.file_problems import why_unreadable
from supervisor.host.gpu.visible import Visible, is_index_or_uuid, names_gpu, nth_gpu
from supervisor.host.stamps import fingerprint, head_of, stamps
from supervisor.host.upstream import Upstream, fresh_port

PASSIVE_PATHS = ("/health", "/metrics", "/v1/models")
PAGE_ASSETS = (".css", ".js", ".ico", ".map", ".svg", ".woff2")


class Access(Enum):
    """What a request means for the unit that it goes to."""

    WORK = auto()
    LIGHT_USE = auto()
    """Starts the unit and resets its idle timer, but takes no room for a job."""
    PAGE_LOAD = auto()
    """May start the unit if there is room, but evicts nothing."""
    PASSIVE = auto()
    """Reaches only a unit that is running, and leaves no trace."""
    FORBIDDEN = auto()


@dataclass(frozen=True)
class UpstreamError:
    """What a reply really says, when the server's own status or shape hides it."""

    status: int
    message: str
    fault: Crash | None = None
    """Set if the server is to blame, and a new process may answer."""
    is_fatal: bool = False
    """The server must not be asked again, since its next answer may be wrong."""
    is_overflow: bool = False
    """The requests that ran together did not fit the KV cache that they share."""


class Unserved(NamedTuple):
    """The error for a request that the unit's command rules out."""

    status: int
    code: str
    message: str


class OwnRoute(NamedTuple):
    path: str
    form_fields: Mapping[str, str]
    """Added to a form that does not have them."""


class Engine:
    """Reads one unit's spec, and does not change after that. Raises ValueError for a spec that it cannot run.

    Making one reads files, as do `notes`, `files`, `file_problems`, `definition`, `version` and `plan`. The
    daemon calls them on a thread.
    """

    program: str | None = None
    """The name of the server's binary. A command that runs it directly can be given more flags."""
    log_reader = Log
    jobs: JobQueue | None = None
    health = "/health"
    facts = ModelFacts()
    """What any model of this kind can do."""
    default_stall = math.inf
    accepts_while_busy = False
    """It takes connections while it works, so it can be checked by opening one."""
    is_remote = False
    stops_on_hang_up = False
    """It drops a request whose connection closes, and the same request may be sent again. So it can be paused."""
    serves_any_api = True
    """Whether the server may have APIs that the supervisor knows only by their routes, such as /sdapi."""
    no_inference: str | None = None
    """Why the unit cannot be the `model` of a request; formatted with its name."""
    has_resumable_streams = False
    tool_paths: tuple[str, ...] = ()
    """Routes that can run commands or reach other hosts, and so are closed to other machines unless there is a key."""
    allows_open_tools = False
    has_hidden_key = False
    """The server asks for a key that its command does not show, so clients must go on giving it."""
    to_download = ""
    """What the server downloads before it loads, such as the name of a repository."""

    @staticmethod
    def config_keys(own: dict[str, Any], inherited: dict[str, Any]) -> dict[str, Any]:
        """A unit's keys, from those in its own table and those in [defaults]."""
        return inherited | own

    def __init__(self, spec: UnitSpec) -> None:
        self.spec = spec
        self.stall = self.default_stall if spec.stall is None else spec.stall
        command = self.command = ServerCommand(spec, self.program)
        if not (self.takes_our_address or command.mentions(PORT) or spec.url):
            unless = f" (if it is meant to run {self.program} itself, check the spelling)" if self.program else ""
            raise ValueError(f"we cannot add flags to this command, so it needs {PORT} for its port, or a url{unless}")
        self.takes_a_profile = bool(command.launcher) or command.mentions(PROFILE_ARGS)
        self.traits = Traits(
            adjustable=self.takes_a_profile and bool(spec.fallbacks),
            is_wrapped=not command.launcher,
            gpus=command.visible_gpus(),
        )

    @property
    def takes_our_address(self) -> bool:
        return bool(self.command.launcher)

    def may_use_gpu(self, index: int, uuid: str) -> bool:
        named = self.traits.gpus
        if named and all(map(is_index_or_uuid, named)):
            return any(names_gpu(name, index, uuid) for name in (*named, *self.traits.side_gpus))
        return named != () if self.spec.gpus is None else index in self.spec.gpus

    def one_gpu(self, visible: Visible, number: int = 0) -> Visible:
        """For a server that uses a single GPU. In a container, there is no telling which one a number means."""
        if visible == () or (self.traits.is_wrapped and self.command.is_container):
            return visible
        return (nth_gpu(visible, number),)

    def notes(self, *, has_config_file: bool = True) -> list[str]:
        """What the owner should know before relying on this unit."""
        return self.file_problems() + gpu_notes(self.spec, self.traits)

    def file_problems(self) -> list[str]:
        """Why this account cannot use the unit's folder, program or model."""
        programs = dict.fromkeys(filter(None, (*self.spec.command[:1], self.command.executable)))
        folder = self.spec.cwd and why_unreadable(Path(self.spec.cwd), is_folder=True)
        return [
            *([f"the working folder {folder}"] if folder else []),
            *(self.command.why_not_found(program) for program in programs if not self.command.locate(program)),
            *(f"the file {problem}" for problem in map(why_unreadable, self.model_files()) if problem),
        ]

    def model_files(self) -> list[Path]:
        return []

    def model_facts(self) -> ModelFacts:
        """As far as the command tells. Reads no file."""
        return self.facts

    def read_model_facts(self) -> ModelFacts:
        """With what the model's files tell. Blocks, and raises OSError or ValueError."""
        return self.model_facts()

    def files(self) -> list[Path]:
        """The program, and the other files whose change makes what was learned of the unit out of date."""
        return [*filter(None, [self.command.locate(self.command.executable)]), *self.model_files()]

    def definition(self) -> Definition:
        """With the files as they are now. state.json stores the identity, so its formula cannot change."""
        spec = self.spec
        identity = fingerprint(spec.command, sorted(spec.env.items()), spec.gpus, spec.fallbacks, stamps(self.files()))
        identity = fingerprint(identity, spec.min_context, spec.min_ubatch, spec.offload)
        return Definition(spec, self.traits, identity, self.version(), self.certain_problems(), self.to_download)

    def certain_problems(self) -> tuple[str, ...]:
        """Those with which no start can succeed. Under `env`, the server may look for its files elsewhere."""
        looks_elsewhere = any(word.startswith(("PATH=", "-C", "--chdir")) for word in self.command.launcher)
        return () if looks_elsewhere else tuple(self.file_problems())

    def version(self) -> tuple[str, str]:
        spec = self.spec
        flags = (spec.url, spec.model) if self.is_remote else (spec.command, sorted(spec.env.items()))
        return fingerprint(*flags)[:8], fingerprint(stamps(self.files()[:1]))[:8]

    def plan(self, profile: Profile, socket: Path, cache: UnitCache | None) -> LaunchPlan:
        """`socket` is a private path that the server may listen on."""
        fallback_args = self.command.fallback_args(profile)
        argv = self.argv(fallback_args, socket.parent) if self.takes_our_address else self.spec.command
        return self.plan_on_a_port(argv, self.log_reader(), fallback_args)

    def dry_run(self) -> DryRun:
        """For a unit with `Traits.has_dry_run`. Blocks. Raises OSError or ValueError if there can be none now."""
        raise NotImplementedError

    def flags_for(self, profile: Profile) -> str:
        """How the owner would change the command, to have it in that profile. For a unit with a dry run."""
        raise NotImplementedError

    def argv(self, fallback_args: Sequence[str], temporary_folder: Path) -> Sequence[str]:
        """The command with our flags added, for one that runs the server directly."""
        return (*self.spec.command, *fallback_args)

    def plan_on_a_port(
        self, argv: Sequence[str], log: Log, profile_args: Sequence[str] = (), env: Mapping[str, str] | None = None
    ) -> LaunchPlan:
        port, spec = fresh_port(), self.spec
        url = spec.url if spec.url and not self.takes_our_address else f"http://127.0.0.1:{PORT}"
        command = self.command.filled_in(argv, self.command.env if env is None else env, str(port), profile_args)
        return LaunchPlan(command, url.replace(PORT, str(port)), port, log, spec.api_key)

    async def is_ready(self, upstream: Upstream) -> bool:
        path = self.spec.health or self.health
        status, _ = await upstream.ask("/" if path == ANY_ANSWER else path)
        return status > 0 if path == ANY_ANSWER else 200 <= status < 300

    async def inspect(self, upstream: Upstream, profile: Profile, observed: Observed) -> list[Event]:
        """Ask a server that has just become ready about itself. Fills in `observed`, and returns any warnings."""
        return []

    def access(self, method: str, path: str) -> Access:
        is_passive = path in (*PASSIVE_PATHS, self.spec.health) or path.endswith(PAGE_ASSETS)
        return Access.PASSIVE if is_passive and method in ("GET", "HEAD") else Access.WORK

    def asks_for_restart(self, path: str) -> bool:
        """Whether the server, instead of answering this route, replaces its own program."""
        return False

    def announces_restart(self, line: str) -> bool:
        """Whether this line of its output comes just before it does so."""
        return False

    def own_route(self, path: str) -> OwnRoute | None:
        """Set if the server does under another path what this one asks for."""
        return None

    def why_unserved(self, path: str) -> Unserved | None:
        """For a POST, as far as the command tells; that of a script tells nothing. Reads no file."""
        return None

    def may_serve_more(self) -> bool:
        """Whether something other than its command has a say in what the server does. Blocks, and raises OSError."""
        return self.is_a_script()

    def is_a_script(self) -> bool:
        """Whether the program, although it has the server's name, may pass on other flags than it is given. Blocks."""
        program = self.command.locate(self.command.executable)
        return bool(program and not why_unreadable(program) and head_of(program).startswith(b"#!"))

    def runs_the_model(self, path: str) -> bool:
        """False for a route that the server can answer while its model is stuck, such as one that counts tokens."""
        return not path.endswith(("tokenize", "_tokens"))

    def error_in(self, status: int, body: bytes) -> UpstreamError | None:
        """Set for a reply that is not to reach the client as it is."""
        return None

    def reason_to_kill(self, log: Log) -> Crash | None:
        """Set if the log shows that the server lives, but must not go on."""
        return None
