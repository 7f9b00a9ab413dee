"""Tells what kind of file `supervisorctl import` was given, and has it converted."""

import re
from pathlib import Path

from supervisor.config.generated import GeneratedConfig
from supervisor.config.preset import import_preset
from supervisor.config.swap.importer import import_swap
from supervisor.config.tables import errors_in
from supervisor.engines.llama.ini import LINE

LARGEST_FILE = 512 << 10
_MODELFILE = re.compile(r"^FROM[ \t]+[^\s:=]", re.IGNORECASE | re.MULTILINE)
_OUR_OWN = re.compile(r"^\[units[.\]]", re.MULTILINE)
_IN_PLACE_OF_A_MODELFILE = (
    'it is an Ollama Modelfile, which import does not read; write a unit with command = "llama-server -m FILE -c N", '
    "where FILE is the GGUF after FROM (`ollama show --modelfile NAME` prints its path) and N is num_ctx. Samplers "
    "and stop go in params.default, clients send the SYSTEM text, and the GGUF's own template replaces TEMPLATE"
)


def import_config(path: Path, server: str = "llama-server") -> GeneratedConfig:
    """`server` is the command for the units of a preset. Raises ConfigError, which names the file and the key."""
    with errors_in(str(path)):
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 10} KiB, so it is not a config file")
        text = content.decode("utf-8-sig", errors="replace")
        if _OUR_OWN.search(text):
            raise ValueError("it is a config of llama-supervisor already; give it to --config")
        if path.suffix == ".ini" or _starts_as_ini(text):
            config = import_preset(content, server)
        elif _MODELFILE.search(text):
            raise ValueError(_IN_PLACE_OF_A_MODELFILE)
        else:
            config = import_swap(content)
        config.comment_out_invalid_units()
        return config


def _starts_as_ini(text: str) -> bool:
    for line in text.splitlines():
        if not (found := LINE.fullmatch(line)) or found["section"] or found["key"]:
            return bool(found)
    return False
