"""Reads the `secrets.env` beside a config, as systemd's EnvironmentFile does for the daemon."""

import re
from pathlib import Path

from supervisor.config.tables import ConfigError, errors_in

_QUOTED = re.compile(r"""[ \t]*(?:'(?P<single>[^']*)'?|"(?P<double>(?:[^"\\]|\\.)*)"?)""", re.DOTALL)
_ASSIGNMENT = re.compile(
    rf"""^[ \t]*(?P<name>[^\s#;=][^=\n]*)=(?P<quoted>(?:{_QUOTED.pattern})*)"""
    r"[ \t]*(?P<bare>(?:[ \t]*(?:[^ \t\n\\]|\\.))*)",
    re.DOTALL | re.MULTILINE,
)


def secrets_file(config: Path) -> Path:
    with errors_in(str(config)):
        return (config if config.is_dir() else config.parent) / "secrets.env"


def read_env_file(file: Path) -> dict[str, str]:
    """Empty if there is no such file. Raises OSError if it cannot be read, and ConfigError if it is not text."""
    try:
        text = file.read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if re.search("[\0\ufeff\ufffd]", text):
        raise ConfigError(f"{file}: systemd cannot read it; save it as UTF-8, with no byte order mark")
    values = {found["name"].rstrip(): _value(found) for found in _ASSIGNMENT.finditer(text)}
    return {name: value for name, value in values.items() if name.isascii() and name.isidentifier()}


def _value(assignment: re.Match[str]) -> str:
    pieces = _QUOTED.findall(assignment["quoted"])
    quoted = "".join(single + _unescape(double, r'["\\`$]') for single, double in pieces)
    return quoted + _unescape(assignment["bare"], ".")


def _unescape(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
