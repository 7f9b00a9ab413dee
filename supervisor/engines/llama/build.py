"""What one llama-server binary can do. Its version number does not say, so its --help is read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from supervisor.engines.flags import Flag
from supervisor.engines.llama.config_files import existing_config_files
from supervisor.host.process import Command, blocking_output_of
from supervisor.host.stamps import fingerprint, stamps

HELP_TIMEOUT = 25.0
"""Below DISK_TIMEOUT, so that a start goes on without the answer."""
MAX_CACHED_BUILDS = 64
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_HELP_ROW = re.compile(
    rf"""^(?P<indent>[ ]{{0,12}})
    (?P<spellings> {_FLAG.pattern} (?:(?:[ ][A-Z]+)?,[ ]*{_FLAG.pattern})* )
    (?P<value> [ ]\S )?
    (?P<description> .* (?:\n[ ]{{13}}.*)* )""",
    re.MULTILINE | re.VERBOSE,
)
"""A value's name follows the spellings after one space. A description follows after several, and goes on far right."""
_VARIABLE = re.compile(r"\(env: (\w+)\)")
_REMOVED = re.compile(r"has been removed(?:\. use (--[\w-]+))?")
_DEFAULT_PORT = re.compile(r"^ *--port .*\(default: (\d{1,5})\)", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    """The default is a build that says nothing of itself."""

    options: tuple[Flag, ...] = ()
    lists_every_flag: bool = False
    """ik_llama.cpp keeps the indented --help of early builds, which is written by hand and leaves out some."""
    has_unix_sockets: bool = False
    variables: frozenset[str] = frozenset()
    hides_slots: bool = False
    """/slots is off by default, as in the builds where it showed the prompts."""
    successors: Mapping[str, str] = field(default_factory=dict)
    """The flag to use in place of one that --help lists as removed."""
    default_port: int | None = None
    reads_config_files: bool = False
    """--help reported using a config.ini. False if no such file exists."""

    @cached_property
    def flags(self) -> frozenset[str]:
        return frozenset(name for option in self.options for name in option.spellings + option.negations)

    @cached_property
    def flags_with_values(self) -> frozenset[str]:
        return frozenset(name for option in self.options if option.takes_value for name in option.spellings)

    @property
    def can_fit(self) -> bool:
        """ik_llama.cpp has a --fit too, but one that takes no value and no target."""
        return "--fit-target" in self.flags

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
        return self.lists_every_flag and "--cache-ram" in self.flags

    def rejected(self, args: Sequence[str]) -> Iterator[str]:
        """The flags that this build is known to exit on. `--flag=value` yields `--flag=`: the value may be a secret."""
        words, may_be_a_value = iter(args if self.lists_every_flag else ()), False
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
    rows = [(row, _REMOVED.search(row["description"])) for row in _HELP_ROW.finditer(text)]
    return Build(
        tuple(_option(row) for row, removed in rows if not removed),
        lists_every_flag=any(not row["indent"] for row, _ in rows),
        has_unix_sockets=".sock" in text,
        variables=frozenset(_VARIABLE.findall(text)),
        hides_slots="slots monitoring endpoint (default: disabled)" in text,
        successors={old: new[1] for row, new in rows if new and new[1] for old in _FLAG.findall(row["spellings"])},
        default_port=int(port[1]) if (port := _DEFAULT_PORT.search(text)) else None,
        reads_config_files="using config file:" in text,
    )


def _option(row: re.Match[str]) -> Flag:
    """The spellings that turn a switch off come last, as in `-cb, --cont-batching, -nocb, --no-cont-batching`."""
    names = tuple(_FLAG.findall(row["spellings"]))
    turn_on = [at for at, name in enumerate(names) if name.startswith("--") and not name.startswith("--no-")]
    end = turn_on[-1] + 1 if turn_on and names[-1].startswith("--no-") and not row["value"] else len(names)
    return Flag(names[:end], tuple(_VARIABLE.findall(row["description"])), bool(row["value"]), names[end:])


_builds: dict[str, Build] = {}


def probe(server: Command) -> Build:
    """`server` is the program, by its full path, and its subcommand if it has one. Blocks."""
    key = fingerprint(stamps([Path(server.argv[0])]), server.argv[1:], existing_config_files(server.env))
    if known := _builds.get(key):
        return known
    build = read_help(blocking_output_of(Command([*server.argv, "--help"], server.env, server.cwd), HELP_TIMEOUT))
    if build.flags:
        _builds[key] = build
    if len(_builds) > MAX_CACHED_BUILDS:
        del _builds[next(iter(_builds))]
    return build
