"""The config.ini files from which llama.cpp 1.0 takes its defaults. No flag turns them off."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from supervisor.engines.llama.ini import FOR_ALL, UNNAMED, read_ini

SYSTEM_FILE = Path("/etc/llama.cpp/config.ini")


def existing_config_files(env: Mapping[str, str]) -> list[Path]:
    """For a server with these variables. A later file overrides an earlier one."""
    folder = env.get("XDG_CONFIG_HOME") or Path(env.get("HOME") or "~", ".config")
    own = Path(os.path.expanduser(folder), "llama.cpp", "config.ini")  # noqa: PTH111  (never raises)
    return [file for file in (SYSTEM_FILE, own) if os.path.isfile(file)]  # noqa: PTH113  (never raises)


def read_config_files(files: Iterable[Path]) -> dict[str, str]:
    """The entries that apply to every model. A file that is unreadable or malformed is the server's to report."""
    entries: dict[str, str] = {}
    for file in files:
        with suppress(OSError, ValueError):
            sections = read_ini(file.read_text(errors="replace"))
            entries |= sections.get(FOR_ALL, {}) | sections[UNNAMED]
    return entries
