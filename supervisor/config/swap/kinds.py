"""Which kind of server a llama-swap command runs, be that directly, in a shell or in a container."""

import re
from pathlib import Path

from supervisor.engines.command import CONTAINER_RUNTIMES, find_program, subcommand_at

_PROGRAMS = {
    "llama": re.compile(r"llama[-_]server[^/]*$"),
    "whisper": re.compile(r"whisper[-_]server[^/]*$"),
    "comfyui": re.compile(r"comfy[^/]*(?:/main\.py)?$", re.IGNORECASE),
}
_IMAGES = {
    "llama": re.compile(r"llama[-_.]?cpp(?![-_]python)[^/]*$|ik[-_]llama[^/]*$", re.IGNORECASE),
    "whisper": re.compile(r"whisper[-_.]?cpp[^/]*$", re.IGNORECASE),
}
_IMAGE = re.compile(r"\w[\w.-]*(?:[/:@]\w[\w.-]*)+")
"""With an owner or a tag, since a bare word may as well name a container or a network."""
_LONGEST_NAME = 255


def kind_of(name: str, command: list[str]) -> str:
    words = re.findall(r"""[^\s;&|'"]+""", " ".join(command))  # a shell takes its whole script as one word
    if name == "comfyui_auto" or ("comfy" in name.lower() and any(word.endswith("main.py") for word in words)):
        return "comfyui"
    runs_it_directly = command and find_program(command, "llama-server") is not None
    if runs_it_directly or any(subcommand_at(words, at) for at in range(len(words))):
        return "llama"
    has_container = not CONTAINER_RUNTIMES.isdisjoint(Path(word).name for word in words)
    return next((kind for word in words for kind in _named_by(word, has_container)), "generic")


def _named_by(word: str, has_container: bool) -> list[str]:
    signs = [*_PROGRAMS.items(), *(_IMAGES.items() if has_container and _IMAGE.fullmatch(word) else ())]
    return [kind for kind, sign in signs if sign.search(word[-_LONGEST_NAME:])]
