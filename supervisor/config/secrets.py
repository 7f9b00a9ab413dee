"""Checks keys, and keeps a unit's secrets out of what is shown of it."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

from supervisor.core.spec import UnitSpec

_SECRET_WORDS = "KEY|TOKEN|SECRET|PASSWORD"
_SECRET_NAME = re.compile(rf"\w*(?:{_SECRET_WORDS})(?:_(?!FILE|DIR|PATH)\w+)?")
_SECRET_FLAGS = {"--api-key": "LLAMA_API_KEY", "--hf-token": "HF_TOKEN", "-hft": "HF_TOKEN"}
_SECRET_IN_COMMAND = re.compile(
    rf"""(?<![\w-])(?:({"|".join(_SECRET_FLAGS)})[\0 =]|({_SECRET_NAME.pattern})=)["']?([^\0\s"'$][^\0\s"']*)"""
)
_SUSPECT = rf"(?:{_SECRET_WORDS}|KEYS|-hft)"
_SUSPECT_FLAG = re.compile(rf"(?=-)[\w-]*{_SUSPECT}", re.IGNORECASE)
_SUSPECT_WITHIN = re.compile(rf"({_SUSPECT}[\s=]).*", re.IGNORECASE | re.DOTALL)


def masked(command: Sequence[str]) -> str:
    """The command for display, with every possible secret hidden. An inline script is cut at its first secret."""
    return shlex.join(
        "***" if _SUSPECT_FLAG.fullmatch(before) else _SUSPECT_WITHIN.sub(r"\1***", word)
        for before, word in pairwise(("", *command))
    )


def secrets_of(spec: UnitSpec) -> Iterator[tuple[str, str]]:
    """Each secret's value, and the name of the environment variable to write in its place."""
    yield from ((value, name) for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name) and len(value) >= 8)
    in_command = _SECRET_IN_COMMAND.findall("\0".join((*spec.command, *spec.stop_command)))
    given = [(value, name or _SECRET_FLAGS[flag]) for flag, name, value in in_command]
    given += [(value, name) for name, value in spec.env.items() if value and _SECRET_NAME.fullmatch(name)]
    given += [(spec.api_key, "API_KEY")] if spec.api_key else []
    exported = {value: name for name, value in os.environ.items()}
    yield from ((value, exported.get(value, name)) for value, name in given)


def with_references(secrets: dict[str, str], text: str) -> str:
    """Replaces each secret with `${env.NAME}`, so that the config still works."""
    if not secrets:
        return text
    longest_first = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
    # Whole words only: a key such as "llama" must not be found in the path of the program.
    return re.sub(rf"(?<![\w/.-])(?:{longest_first})(?![\w/.-])", lambda found: f"${{env.{secrets[found[0]]}}}", text)


def problem_with_keys(keys: Sequence[str]) -> str | None:
    is_sendable = all(key == key.strip() and key.isprintable() for key in keys)
    return None if is_sendable else "no client can send a key with a line break, or a blank at its end"
