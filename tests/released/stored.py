"""The units that wrote state_dir/, and the fingerprints by which a release knew their data for its own.

The formulas are frozen copies. A daemon that reckons one differently throws away what its users have stored.
"""

import hashlib
import re
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support import tools

STATE_DIR = Path(__file__).with_name("state_dir")
GPU_MIB = 115
PROMPT = "word " * 60
UNITS = {
    "reduced": {"command": "./llama-server -m tiny.gguf -t 1 -c 4096 -ngl 99", "group": "g", "keep_cache": False},
    "cached": {
        "command": "./llama-server -m fast.gguf -t 1 -c 512 -b 256 -ub 128 -ngl 99 --cache-ram 64 -a cached --seed 1",
        "env": {"LLAMA_ARG_N_PREDICT": "64", "LLAMA_ARG_THREADS": "1", "COLOUR": "none"},
        "group": "g",
    },
    "stopped": {
        "command": "./llama-server -m fast.gguf -t 1 -c 256 -ngl 99",
        "keep_cache": False,
        "gpus": [0],
        "min_context": 128,
        "min_ubatch": 64,
        "offload": False,
        "fallbacks": [{"name": "small", "args": "-ub 64"}],
    },
}


def link_files(folder):
    """So that the commands, and with them the stored data, hold no path of one machine."""
    for file in (tools.tiny_model(), tools.fast_model()):
        (folder / file.name).symlink_to(file)
    (folder / "llama-server").symlink_to(tools.llama_server())


@contextmanager
def history_of(daemon):
    with closing(sqlite3.connect(daemon.state_dir / "recorder.sqlite", timeout=60)) as history, history:
        yield history


@dataclass(frozen=True)
class Fallback:
    """Its repr, with this name, is part of an identity."""

    name: str
    args: tuple[str, ...]


def fingerprint(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(file):
    return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns


def exact_stamp(file):
    return *stamp(file), file.stat().st_ctime_ns


def command_and_env(unit):
    return tuple(unit["command"].split()), sorted(unit.get("env", {}).items())


def identity(unit, folder):
    command, env = command_and_env(unit)
    gpus = tuple(unit["gpus"]) if "gpus" in unit else None
    fallbacks = tuple(Fallback(each["name"], tuple(each["args"].split())) for each in unit.get("fallbacks", ())) or None
    files = [stamp(folder / command[0]), stamp(folder / command[command.index("-m") + 1])]
    limits = unit.get("min_context"), unit.get("min_ubatch", 128), unit.get("offload", True)
    return fingerprint(fingerprint(command, env, gpus, fallbacks, files), *limits)


def flags_column(unit):
    return fingerprint(*command_and_env(unit))[:8]


def build_column():
    return fingerprint([stamp(tools.llama_server())])[:8]


def cache_key():
    """Of the unit `cached`, less the flags and variables that have no bearing on a cache."""
    args, variables = ["-m", "fast.gguf", "--seed", "1"], [("LLAMA_ARG_N_PREDICT", "64")]
    files = [exact_stamp(file) for file in (tools.llama_server(), tools.fast_model(), tools.fast_model())]
    return fingerprint(args, variables, files, [], build_info())


@cache
def build_info():
    """As the server's /props has it."""
    shown = subprocess.check_output([tools.llama_server(), "--version"], stderr=subprocess.STDOUT, text=True)
    return "b{}-{}".format(*re.search(r"(\d+)(?: \(|, commit )(\w+)\)", shown).groups())
