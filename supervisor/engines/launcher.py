"""Where a command runs its server."""

from collections.abc import Sequence
from pathlib import Path

CONTAINER_RUNTIMES = {"docker", "podman"}
ENCLOSURES = {"bash", "sh", *CONTAINER_RUNTIMES}
"""Flags that we add to these would not reach the server, or its address would not reach us."""
EXEC_WRAPPERS = {"chrt", "env", "ionice", "nice", "nohup", "numactl", "prlimit", "setarch", "stdbuf", "taskset"}
SUBCOMMANDS = {("llama", "serve"): "llama-server", ("llama", "server"): "llama-server"}
"""Other ways to run a server."""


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


def subcommand_at(argv: Sequence[str], index: int) -> str | None:
    """The word that makes the program at this index a server, as "serve" does for `llama`."""
    following = "".join(argv[index + 1 : index + 2])
    return following if (Path(argv[index]).name, following) in SUBCOMMANDS else None
