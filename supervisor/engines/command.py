"""A unit's command line: where its server's flags begin, and how its placeholders are filled in."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from supervisor.core.profile import Profile
from supervisor.core.spec import PORT, PROFILE_ARGS, UnitSpec
from supervisor.host.file_problems import why_unreadable
from supervisor.host.gpu.visible import ROCR_DEVICES, VISIBLE_DEVICES, Visible, visible_with
from supervisor.host.process import Command
from supervisor.host.systemd import PRIVATE_VARIABLES

NO_DEBUGGER = Path(__file__).with_name("no_debugger")
"""Holds a `gdb` that lets a ggml program log why it aborts, and debugs nothing."""
_NOT_INHERITED = {*PRIVATE_VARIABLES, "LLAMA_SUPERVISOR_KEY", "GGML_NO_BACKTRACE"}
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
CONTAINER_RUNTIMES = {"docker", "podman"}
ENCLOSURES = {"bash", "sh", *CONTAINER_RUNTIMES}
"""Flags that we add to these would not reach the server, or its address would not reach us."""
EXEC_WRAPPERS = {"chrt", "env", "ionice", "nice", "nohup", "numactl", "prlimit", "setarch", "stdbuf", "taskset"}
SUBCOMMANDS = {("llama", "serve"): "llama-server", ("llama", "server"): "llama-server"}
"""Other ways to run a server."""
ASK_FOR_A_PASSWORD = {"doas", "pkexec", "su", "sudo"}


class ServerCommand:
    def __init__(self, spec: UnitSpec, program: str | None) -> None:
        """`program` is the name of the server's own binary, to which we can add flags if the command runs it.

        Raises ValueError for a command that has a part missing, or one too many.
        """
        self._spec = spec
        if spec.command and spec.command[0].startswith("-"):
            raise ValueError(f"it starts with a flag; put the program before that, such as {program or 'python'}")
        self.env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | spec.env
        if spec.gpus == ():
            self.hide_gpus()
        at = find_program(spec.command, program) if program else None
        self.executable = spec.command[at or 0] if spec.command else ""
        """`program` as the command names it; for a script or a container, the command's first word."""
        self.subcommand = () if at is None else tuple(filter(None, [subcommand_at(spec.command, at)]))
        self.launcher = () if at is None else (*spec.command[: at + 1], *self.subcommand)
        """The command up to the server's flags; empty for a script or a container."""
        self.args = spec.command[len(self.launcher) :]
        self.process_names = {program, *(name for (name, _), server in SUBCOMMANDS.items() if server == program)}
        """What the server's own process can be called."""
        self.assigned = dict(word.split("=", 1) for word in self.launcher if ASSIGNMENT.match(word))
        """The variables that the command sets, as in `nice env HF_HOME=/srv llama-server`."""
        if program and not (self.launcher or spec.url or self.mentions(PORT)):
            _refuse_what_hides_the_server(spec.command, program)

    def hide_gpus(self) -> None:
        """Even with nothing to place there, a CUDA program takes memory on every GPU that it can see."""
        self.env[VISIBLE_DEVICES] = self._spec.env.get(VISIBLE_DEVICES, "")

    def visible_gpus(self, **set_by_server: str) -> Visible:
        """The unit's `gpus` takes the place of the daemon's variables, but not of the unit's own."""
        spec, set_later = self._spec, self.assigned | set_by_server
        if not spec.gpus:
            return visible_with(self.env | set_later) if spec.gpus is None else ()
        if self.is_container:
            return spec.gpus
        inherited = {name: value for name, value in self.env.items() if name not in (VISIBLE_DEVICES, ROCR_DEVICES)}
        env = inherited | spec.env | set_later
        return visible_with(env, among=None if VISIBLE_DEVICES in env else spec.gpus)

    @property
    def is_container(self) -> bool:
        """Whether the command names docker or podman, or is a script whose `stop_command` suggests a container."""
        names = {Path(word).name for word in " ".join(self._spec.command).split()}
        return not self.launcher and bool(self._spec.stop_command or CONTAINER_RUNTIMES & names)

    @property
    def stop_needs_port(self) -> bool:
        return any(PORT in word for word in self._spec.stop_command)

    def mentions(self, placeholder: str) -> bool:
        return any(placeholder in word for word in (*self._spec.command, *self._spec.env.values()))

    def fallback_args(self, profile: Profile) -> tuple[str, ...]:
        return next((step.args for step in self._spec.fallbacks or () if step.name == profile.fallback), ())

    def filled_in(self, argv: Sequence[str], env: Mapping[str, str], port: str, profile_args: Sequence[str]) -> Command:
        def fill(word: str) -> str:
            return word.replace(PORT, port).replace(PROFILE_ARGS, shlex.join(profile_args))

        env = {**env, "PATH": f"{NO_DEBUGGER}{os.pathsep}{env.get('PATH', os.defpath)}"}
        return Command(
            [filled for word in argv for filled in (profile_args if word == PROFILE_ARGS else [fill(word)])],
            {name: fill(value) for name, value in env.items()},
            self._spec.cwd,
            [fill(word) for word in self._spec.stop_command],
        )

    def locate(self, program: str) -> Path | None:
        found = shutil.which(self.resolve(program) if os.sep in program else program, path=self.env.get("PATH"))
        return Path(found) if found else None

    def why_not_found(self, program: str) -> str:
        """For a program that `locate` does not find."""
        path = self.resolve(program)
        is_there = os.sep in program and (problem := why_unreadable(path)) not in (None, f"{path} does not exist")
        return f"the program {problem}" if is_there else f"the program {program} was not found"

    def resolve(self, path: str) -> Path:
        return Path(self._spec.cwd or ".", path)


def find_program(argv: Sequence[str], name: str) -> int | None:
    """The index of the word that runs the named server, if the command does so itself or through exec wrappers."""
    searched = argv if Path(argv[0]).name in EXEC_WRAPPERS else argv[:1]
    for index, word in enumerate(searched):
        program = Path(word)
        if program.name in ENCLOSURES:
            break
        if (subcommand := subcommand_at(argv, index)) and SUBCOMMANDS[program.name, subcommand] == name:
            return index
        if name in program.name and program.suffix not in (".sh", ".py") and "=" not in word:
            return index
    return None


def _refuse_what_hides_the_server(argv: Sequence[str], name: str) -> None:
    """Such as `sudo`, `time`, `screen` or a copied prompt. Adding ${PORT} would be the wrong cure for these."""
    first = Path(argv[0]).name
    if first in ASK_FOR_A_PASSWORD:
        cure = "leave it out, and give the daemon's account the rights (for a GPU, the groups render and video)"
        raise ValueError(f"{first} would wait for a password; {cure}")
    before_any_shell = list(takewhile(lambda word: Path(word).name not in ENCLOSURES, argv))
    if any(find_program(before_any_shell[at : at + 2], name) == 0 for at in range(len(before_any_shell))):
        raise ValueError(f"we cannot add flags to {name} behind {first!r}; leave that out, or add --port {PORT}")


def subcommand_at(argv: Sequence[str], index: int) -> str | None:
    """The word that makes the program at this index a server, as "serve" does for `llama`."""
    following = "".join(argv[index + 1 : index + 2])
    return following if (Path(argv[index]).name, following) in SUBCOMMANDS else None
