"""llama.cpp's INI dialect, which its config.ini and its router's presets share.

configparser would misread it: a `;` or `#` ends a value even with no blank before it, and keys may precede any header.
"""

import re

FOR_ALL, UNNAMED = "*", "default"
LINE = re.compile(
    r"""\s*+ (?: \[(?P<section>[^\]]+)\] | (?P<key>[A-Za-z_][\w.-]*) \s* = (?P<value>[^;#]*) )? \s* (?:[;#].*)?""",
    re.VERBOSE,
)


def read_ini(text: str) -> dict[str, dict[str, str]]:
    """A repeated section replaces the first. Raises ValueError, which quotes no line, since that may be a secret."""
    sections: dict[str, dict[str, str]] = {UNNAMED: {}}
    entries = sections[UNNAMED]
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (found := LINE.fullmatch(line)):
            raise ValueError(f"line {number} is neither a [name] nor key = value, with no dashes before the key")
        if found["section"]:
            entries = sections[found["section"].strip()] = {}
        elif found["key"]:
            entries[found["key"]] = found["value"].strip()
    return sections
