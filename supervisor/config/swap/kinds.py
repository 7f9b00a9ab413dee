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
    "llama": re.compile(r"(?<!o)llama[-_.]?cpp(?![-_]python)[^/]*$|ik[-_]llama[^/]*$", re.IGNORECASE),
    "whisper": re.compile(r"whisper[-_.]?cpp[^/]*$", re.IGNORECASE),
}
_LONGEST_NAME = 255


def kind_of(name: str, command: list[str]) -> str:
    words = re.findall(r"""[^\s;&|'"]+""", " ".join(command))  # a shell takes its whole script as one word
    if name == "comfyui_auto" or ("comfy" in name.lower() and any(word.endswith("main.py") for word in words)):
        return "comfyui"
    if command and find_program(command, "llama-server") is not None:
        return "llama"
    if any(subcommand_at(words, at) for at in range(len(words))):
        return "llama"
    in_container = CONTAINER_RUNTIMES & {Path(word).name for word in words}
    images = [word for word in words if in_container and ":/" not in word and not word.startswith("/")]
    return _first_named(words, _PROGRAMS) or _first_named(images, _IMAGES) or "generic"


def _first_named(words: list[str], signs: dict[str, re.Pattern[str]]) -> str | None:
    return next((kind for word in words for kind, sign in signs.items() if sign.search(word[-_LONGEST_NAME:])), None)
