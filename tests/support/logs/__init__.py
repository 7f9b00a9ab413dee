"""Logs of real llama.cpp and whisper.cpp runs. index.tsv gives each one's exit, command and model-labelled cause."""

import csv
from pathlib import Path

FOLDER = Path(__file__).parent
INDEX = list(csv.DictReader((FOLDER / "index.tsv").read_text().splitlines(), delimiter="\t"))


def lines_of(name: str) -> list[str]:
    return (FOLDER / name).read_text(encoding="utf-8", errors="replace").splitlines()
