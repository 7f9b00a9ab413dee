"""Where a command runs its server."""

from collections.abc import Sequence
from pathlib import Path

ENCLOSURES = {"bash", "sh", "docker", "podman"}
"""Flags that we add to these would not reach the server, or its address would not reach us."""
EXEC_WRAPPERS = {"chrt", "env", "ionice", "nice", "nohup", "numactl", "prlimit", "setarch", "stdbuf", "taskset"}


def find_program(argv: Sequence[str], name: str) -> int | None:
    """Where the command runs the named server, if it does so itself or through wrappers that exec it."""
    searched = argv if Path(argv[0]).name in EXEC_WRAPPERS else argv[:1]
    for index, word in enumerate(searched):
        program = Path(word)
        if program.name in ENCLOSURES:
            break
        if name in program.name and program.suffix not in (".sh", ".py") and "=" not in word:
            return index
    return None
