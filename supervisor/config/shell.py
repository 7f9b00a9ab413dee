"""Reads a command as written in a shell script or a systemd service, without running a shell."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from supervisor.config.shell_expansion import assigned_value, expand
from supervisor.config.shell_words import Word, statements, without_detaching
from supervisor.core.spec import PORT
from supervisor.engines.command import ASSIGNMENT

_IGNORED_COMMANDS = ("set", "echo", "clear", "wait", "disown")
_NEED_A_SHELL = ("source", ".", "if", "for", "while", "ulimit")
_SYSTEMD_SETTINGS = {"Environment": "export", "WorkingDirectory": "cd", "ExecStart": "exec"}
"""In the order in which they take effect."""
_SYSTEMD_CURES = {"EnvironmentFile": "give its variables in the key `env`", "ExecStartPre": "put it in a script"}
_OWN_PATH = ("0", "BASH_SOURCE", "BASH_SOURCE[0]")


@dataclass
class Script:
    argv: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: Path | None = None


def read_script(text: str, environ: Mapping[str, str]) -> Script:
    """Raises ValueError for whatever only a shell could do. `${PORT}`, `${PROFILE_ARGS}` and `${env.X}` are kept.

    The script is taken to lie in the folder where it starts.
    """
    script = Script()
    variables = dict(environ) | dict.fromkeys(_OWN_PATH, str(Path(environ.get("PWD", "."), "script")))
    for statement in _as_a_script(list(statements(text))):
        first = statement[0]
        if first.source in _IGNORED_COMMANDS:
            continue
        if script.argv and not first.source.startswith("-"):
            raise ValueError(
                f"there is a second command on its line {first.line}; end the line before it with a backslash, "
                "or put the commands in a script of their own"
            )
        _run(without_detaching(statement), script, variables, environ)
    if not script.argv:
        raise ValueError("there is no command in it")
    return script


def read_words(text: str, environ: Mapping[str, str]) -> list[str]:
    return [each for statement in statements(text) for word in statement for each in expand(word, environ)]


def detaches(text: str) -> bool:
    """Whether `read_script` leaves out a redirection or a `&`."""
    commands = (statement for statement in statements(text) if statement[0].source not in _IGNORED_COMMANDS)
    return any(without_detaching(command) != command for command in commands)


def _as_a_script(lines: list[list[Word]]) -> list[list[Word]]:
    """A systemd service becomes the shell commands that do the same. Its other settings are left out."""
    if not any(first.source.startswith("ExecStart=") for first, *_ in lines):
        return lines
    commands: dict[str, list[list[Word]]] = {setting: [] for setting in _SYSTEMD_SETTINGS}
    for (source, line), *rest in lines:
        setting, _, value = source.partition("=")
        if setting in _SYSTEMD_CURES:
            raise ValueError(f"{setting} on its line {line} is not read; {_SYSTEMD_CURES[setting]}")
        if setting in commands:
            commands[setting].append(
                [*(Word(each, line) for each in (_SYSTEMD_SETTINGS[setting], value) if each), *rest]
            )
        elif not (ASSIGNMENT.match(source) or source.startswith("[")):
            commands["ExecStart"].append([Word(source, line), *rest])  # flags, after a forgotten backslash
    return [command for each in commands.values() for command in each]


def _run(statement: Sequence[Word], script: Script, variables: dict[str, str], environ: Mapping[str, str]) -> None:
    exported = statement[0].source == "export"
    assigned: dict[str, str] = {}
    if script.argv:
        words = [each for word in statement for each in expand(word, variables)]
    else:
        assigned, words = _assignments_and_command(statement, variables)
    if exported or not words:
        inherited = {name: value for name, value in assigned.items() if exported or name in {*environ, *script.env}}
        script.env |= inherited | {name: variables[name] for name in words if name in variables}
        variables |= assigned
    elif words[0] == "cd" and len(words) == 2:
        script.cwd = Path(script.cwd or ".", words[1])
        variables["PWD"] = os.path.normpath(Path(variables.get("PWD", "."), words[1]))
    elif words[0] in _NEED_A_SHELL:
        raise ValueError(f"{words[0]!r} needs a shell; put the lines in a script and give that script {PORT}")
    else:
        script.env |= assigned
        script.argv += words


def _assignments_and_command(statement: Sequence[Word], variables: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """`env` and `export` get their words without the quotes, so to them 'NAME=a b' is an assignment too."""
    assigned: dict[str, str] = {}
    command: list[str] = []
    takes_quoted = False
    for word, following in zip(statement, [*statement[1:], None], strict=True):
        is_plain_env = word.source == "env" and following and not following.source.startswith("-")
        if command:
            command += expand(word, variables)
        elif ASSIGNMENT.match(word.source):
            assigned[word.source.partition("=")[0]] = assigned_value(word, variables | assigned)
        elif is_plain_env or word.source in ("export", "exec"):
            takes_quoted = word.source != "exec"
        else:
            command = expand(word, variables)
            while takes_quoted and command and ASSIGNMENT.match(command[0]):
                name, _, value = command.pop(0).partition("=")
                assigned[name] = value
    return assigned, command
