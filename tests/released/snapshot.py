"""The files of interface/. Each names subjects, and below them, indented, the words that all of those offer."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).with_name("interface")


def write(area, offers):
    alike = defaultdict(list)
    for subject, words in offers.items():
        alike[" ".join(sorted(set(words)))].append(subject)
    indented = textwrap.TextWrapper(120, " " * 4, " " * 4, break_long_words=False, break_on_hyphens=False)
    lines = [line for words, subjects in alike.items() if words for line in (*subjects, indented.fill(words))]
    (FOLDER / f"{area}.txt").write_text("\n".join(lines) + "\n")


def read(area):
    blocks = re.findall(r"((?:^\S.*\n)+)((?:^ .*\n)+)", (FOLDER / f"{area}.txt").read_text(), re.MULTILINE)
    return {subject: set(words.split()) for subjects, words in blocks for subject in subjects.splitlines()}


def losses(area, offers):
    return [
        f"{subject} has lost {' '.join(sorted(lost))}"
        for subject, words in read(area).items()
        if (lost := words - set(offers.get(subject, ())))
    ]
