"""Runs a [[notify]] rule's command for one notification."""

import json
import os
import re
import shutil
from pathlib import Path

import msgspec

from supervisor.config.tables import map_strings
from supervisor.core.notify_policy import Notification
from supervisor.core.sentences import plain
from supervisor.core.spec import NotifySpec
from supervisor.host.blocking import in_thread
from supervisor.host.process import Command, run_command
from supervisor.host.systemd import PRIVATE_VARIABLES

TIME_LIMIT = 30.0
LONGEST_TEXT = 800
"""Characters. In any script they stay within the 4,096 bytes of an ntfy message."""
MOST_LINES = 20
NO_PROGRAM = "there is no such program, or it may not be run"
_NOT_INHERITED = {*PRIVATE_VARIABLES, "LLAMA_SUPERVISOR_KEY"}


def program_name(rule: NotifySpec) -> str:
    """All of a command that may be shown. Its first word may be a whole command line, written as one by mistake."""
    return Path(rule.command[0].split()[0]).name


async def deliver(rule: NotifySpec, notification: Notification) -> str | None:
    """Returns what went wrong, if anything. After ": " comes the command's own last line, which may hold a token."""
    try:
        program = await in_thread(f"the disk with {program_name(rule)}", lambda: shutil.which(rule.command[0]))
    except OSError as error:
        return str(error)
    if not program:
        return NO_PROGRAM
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    command = Command([program, *rule.command[1:]], env | {"SUPERVISOR_EVENT": _as_json(notification)})
    return await run_command(command, f"{plain(notification.sentence, LONGEST_TEXT)}\n".encode(), TIME_LIMIT)


def without_arguments(problem: str, rule: NotifySpec) -> str:
    """Hides whatever part of the command's arguments is long enough to be a token."""
    parts = re.findall(r"[\w-]{6,}", " ".join(rule.command[1:]))
    for part in sorted(parts, key=len, reverse=True):
        problem = problem.replace(part, "***")
    return problem


def _as_json(notification: Notification) -> str:
    """The kernel refuses a variable that is very long."""
    fields = msgspec.to_builtins(notification.event) | {"on": notification.word, "sentence": notification.sentence}
    fields = {key: value[-MOST_LINES:] if isinstance(value, list | tuple) else value for key, value in fields.items()}
    return json.dumps(map_strings(lambda text: plain(text, LONGEST_TEXT), fields), ensure_ascii=False)
