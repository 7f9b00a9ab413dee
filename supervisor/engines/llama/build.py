"""What one llama-server binary can do. Its version number does not say, so its --help is read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.from_thread import start_blocking_portal

from supervisor.engines.llama.config_files import existing_config_files
from supervisor.host.process import Command, output_of
from supervisor.host.stamps import fingerprint, stamps

HELP_TIMEOUT = 25.0
"""Below DISK_TIMEOUT, so that a start goes on without the answer."""
MAX_CACHED_BUILDS = 64
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_HELP_ROW = re.compile(rf"^({_FLAG.pattern}(?:, *{_FLAG.pattern})*)( \S)?(?!.*has been removed)", re.MULTILINE)
"""A value's name follows the flag's spellings after one space; a description follows after several."""
_REMOVED = re.compile(rf"^({_FLAG.pattern}(?:, *{_FLAG.pattern})*).*has been removed\. use (--[\w-]+)", re.MULTILINE)
_DEFAULT_PORT = re.compile(r"^--port .*\(default: (\d{1,5})\)", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    flags: frozenset[str]
    has_unix_sockets: bool
    flags_with_values: frozenset[str] = frozenset()
    hides_slots: bool = False
    """/slots is off by default, as in the builds where it showed the prompts."""
    variables: frozenset[str] = frozenset()
    successors: Mapping[str, str] = field(default_factory=dict)
    """The flag to use in place of one that --help lists as removed."""
    default_port: int | None = None
    reads_config_files: bool = False
    """--help reported using a config.ini. False if no such file exists."""

    @property
    def is_1_0_or_later(self) -> bool:
        """For the few changes of that release that neither --help nor /props mentions."""
        return "--load-mode" in self.flags

    @property
    def traces_without_prompts(self) -> bool:
        """`-lv 4` logs whole prompts on older builds. It stopped doing so when the line prefix became the default."""
        return "--no-log-prefix" in self.flags

    @property
    def refuses_by_its_flags(self) -> bool:
        """Whether embeddings are known to need their flag. This is not assumed of a build older than --cache-ram."""
        return "--cache-ram" in self.flags

    def rejected(self, args: Sequence[str]) -> Iterator[str]:
        """The flags that this build would exit on. `--flag=value` yields `--flag=`, as the value may be a secret."""
        words, may_be_a_value = iter(args), False
        for word in words:
            name, equals, _ = word.partition("=")
            spelling = (name.replace("_", "-") if name.startswith("--") else name) + equals
            is_flag = bool(_FLAG.fullmatch(name)) and (name.startswith("--") or not may_be_a_value)
            is_unknown = is_flag and spelling not in self.flags
            may_be_a_value = is_unknown and not equals
            if is_unknown:
                yield spelling
            elif spelling in self.flags_with_values:
                next(words, None)


def read_help(text: str) -> Build:
    rows = [(_FLAG.findall(spellings), value) for spellings, value in _HELP_ROW.findall(text)]
    return Build(
        frozenset(flag for flags, _ in rows for flag in flags),
        has_unix_sockets=".sock" in text,
        flags_with_values=frozenset(flag for flags, value in rows if value for flag in flags),
        hides_slots="slots monitoring endpoint (default: disabled)" in text,
        variables=frozenset(re.findall(r"\(env: (\w+)\)", text)),
        successors={old: new for spellings, new in _REMOVED.findall(text) for old in _FLAG.findall(spellings)},
        default_port=int(port[1]) if (port := _DEFAULT_PORT.search(text)) else None,
        reads_config_files="using config file:" in text,
    )


_builds: dict[str, Build] = {}


def probe(server: Command) -> Build:
    """`server` is the program, by its full path, and its subcommand if it has one. Blocks."""
    key = fingerprint(stamps([Path(server.argv[0])]), server.argv[1:], existing_config_files(server.env))
    if known := _builds.get(key):
        return known
    with start_blocking_portal() as own_loop:
        build = read_help(own_loop.call(_help_text, server))
    if build.flags:
        _builds[key] = build
    if len(_builds) > MAX_CACHED_BUILDS:
        del _builds[next(iter(_builds))]
    return build


async def _help_text(server: Command) -> str:
    with anyio.move_on_after(HELP_TIMEOUT):
        return await output_of(Command([*server.argv, "--help"], server.env, server.cwd))
    return ""
