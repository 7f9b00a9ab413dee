"""Reads YAML into plain values, with size limits that also hold when anchors are expanded."""

import re
from typing import Any

import yaml

LARGEST_EXPANSION = 4 << 20
"""In characters, once every anchor or macro is written out."""
MAX_DEPTH = 32
_COST_OF_A_VALUE = 16
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"-?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]{1,2})?")


class ExpansionBudget:
    def __init__(self, source: str) -> None:
        self._source, self._left = source, LARGEST_EXPANSION

    def spend(self, value: object) -> None:
        self._left -= _COST_OF_A_VALUE + (len(value) if isinstance(value, str) else 0)
        if self._left < 0:
            raise ValueError(f"its {self._source} expand to more than {LARGEST_EXPANSION >> 20} MiB")


def read_document(content: bytes) -> Any:
    """Raises ValueError, which gives a line's number but not its text, since that may be a secret."""
    try:
        root = yaml.compose(content, yaml.BaseLoader)
        return root and _to_python(root, ExpansionBudget("anchors"))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML: {error.problem}{_hint(content)}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ValueError("it is not UTF-8 text, or holds a control character") from None
    except RecursionError:
        raise ValueError("it is nested too deeply, or an anchor contains itself") from None


def _hint(content: bytes) -> str:
    """A no-break space looks like a plain one, and the parser stumbles only on a later line."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f"; line {line} has a no-break space, as web pages have; type a plain one" if found else ""


def _to_python(node: yaml.Node, budget: ExpansionBudget, depth: int = 0) -> Any:
    budget.spend(node.value)
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, yaml.ScalarNode):
        node.value.encode()  # an escape can spell half a surrogate pair
        return node.value if node.style else _parse_scalar(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_to_python(item, budget, depth + 1) for item in node.value]
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, item in node.value:
        line, value = key.start_mark.line + 1, _to_python(item, budget, depth + 1)
        if isinstance(_to_python(key, budget, depth + 1), list | dict):
            raise ValueError(f"line {line} has a list or a mapping as a key; put it in quotes")
        if key.value in own:
            raise ValueError(f"line {line} repeats the key {key.value!r}")
        if key.value != "<<":
            own[key.value] = value
            continue
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise ValueError(f"line {line} merges something that is not a mapping")
            inherited = parent | inherited
    return inherited | own


def _parse_scalar(text: str) -> object:
    """As in YAML 1.2. PyYAML's own rules are those of 1.1, where `no` is false, `1:30` is 90 and `1e-5` is text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)
