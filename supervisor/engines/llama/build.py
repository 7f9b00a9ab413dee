"""What one llama-server binary can do. Its version number does not say, so its --help is read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from supervisor.host.process import Command, output_of
from supervisor.host.stamps import fingerprint, stamps

HELP_TIMEOUT = 30.0
MOST_BUILDS = 64
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_HEAD = re.compile(rf"^({_FLAG.pattern}(?:, *{_FLAG.pattern})*)( \S)?(?!.*has been removed)", re.MULTILINE)
"""A row of --help. One space after the spellings comes the name of a value; the description is further off."""


@dataclass(frozen=True)
class Build:
    flags: frozenset[str]
    has_unix_sockets: bool
    flags_with_values: frozenset[str] = frozenset()
    hides_slots: bool = False
    """Unless asked, as builds did while /slots showed the prompts."""

    @property
    def traces_without_prompts(self) -> bool:
        """`-lv 4` logs whole prompts on older builds. It stopped doing so when the line prefix became the default."""
        return "--no-log-prefix" in self.flags

    def rejected(self, args: Sequence[str]) -> Iterator[str]:
        """The flags that it would exit on. Of `--flag=value` only `--flag=`, since the value may be a secret."""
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
    rows = [(_FLAG.findall(spellings), value) for spellings, value in _HEAD.findall(text)]
    return Build(
        frozenset(flag for flags, _ in rows for flag in flags),
        has_unix_sockets=".sock" in text,
        flags_with_values=frozenset(flag for flags, value in rows if value for flag in flags),
        hides_slots="slots monitoring endpoint (default: disabled)" in text,
    )


_builds: dict[str, Build] = {}


async def probe(binary: Path, env: dict[str, str], cwd: str | None) -> Build:
    key = fingerprint(stamps([binary]))
    if known := _builds.get(key):
        return known
    text = ""
    with anyio.move_on_after(HELP_TIMEOUT):
        text = await output_of(Command([str(binary), "--help"], env, cwd))
    build = read_help(text)
    if build.flags and len(_builds) < MOST_BUILDS:
        _builds[key] = build
    return build
