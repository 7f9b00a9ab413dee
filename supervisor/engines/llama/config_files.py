"""The config.ini files from which llama.cpp 1.0 takes its defaults. No flag turns them off."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

SYSTEM_FILE = Path("/etc/llama.cpp/config.ini")
_SECTION = re.compile(r"\[\s*(.*?)\s*\]")
_COMMENT = re.compile(r"[;#].*")


def existing_config_files(env: Mapping[str, str]) -> list[Path]:
    """For a server with these variables. A later file overrides an earlier one."""
    folder = env.get("XDG_CONFIG_HOME") or Path(env.get("HOME") or "~", ".config")
    own = Path(os.path.expanduser(folder), "llama.cpp", "config.ini")  # noqa: PTH111  (never raises)
    return [file for file in (SYSTEM_FILE, own) if os.path.isfile(file)]  # noqa: PTH113  (never raises)


def read_config_files(files: Iterable[Path]) -> dict[str, str]:
    """The entries that apply to every model. A file that is unreadable or malformed is the server's to report."""
    entries: dict[str, str] = {}
    for file in files:
        with suppress(OSError):
            entries |= _entries(file.read_text(errors="replace"))
    return entries


def _entries(text: str) -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"*": {}, "default": {}}
    section = sections["default"]
    for line in text.splitlines():
        key, equals, value = _COMMENT.sub("", line).partition("=")
        if header := _SECTION.match(line):
            section = sections[header[1]] = {}
        elif equals:
            section[key.strip()] = value.strip()
    return sections["*"] | sections["default"]
