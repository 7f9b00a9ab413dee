"""What a shell would make of one word: its quotes, variables, sums and the few commands that only name a value."""

import ast
import math
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from supervisor.config.shell_words import (
    IN_BRACES,
    IN_PARENTHESES,
    OPERATOR,
    PIECE,
    WORD_BREAK,
    Word,
    statements,
    without_detaching,
)
from supervisor.config.tables import VARIABLE, UnsetVariableError
from supervisor.core.spec import PORT, PROFILE_ARGS

Variables = Mapping[str, str]

_EXPANSION = re.compile(
    rf"""
      \\(?P<escaped>    [$`"\\\n] )
    | \$\(\((?P<sum>    {IN_PARENTHESES} )\)\)
    | \$\((?P<command>  {IN_PARENTHESES} )\)
    | (?P<unreadable>   \$\( | ` )
    | \$(?P<plain>      [A-Za-z_]\w* | [@*\d] )
    | \$\{{(?P<braced>  {IN_BRACES} )\}}
    """,
    re.VERBOSE,
)
_PARAMETER = re.compile(r"(env\..*|\w+|BASH_SOURCE\[0\])(?:(:?[-+])(.*))?")
_SCRIPT_ARGUMENTS = ("$@", '"$@"', "$*", '"${@}"')
_SEARCH_PATHS = ("PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
"""Scripts append to these variables, so an unset one is not an error."""
_ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: math.trunc(left / right),
    ast.Pow: lambda left, right: math.trunc(math.pow(left, right)),
}


def expand(word: Word, variables: Variables) -> list[str]:
    with _on_line(word.line):
        return _expand(word.source, variables)


def assigned_value(word: Word, variables: Variables) -> str:
    """The value in a word of the form NAME=value."""
    name, _, source = word.source.partition("=")
    with _on_line(word.line):
        if source.startswith("("):
            raise ValueError(f"the array {name} needs a shell; write its words in the command itself")
        return _unquote(source, variables, tilde=r"(?:^|(?<=:))~[^/:]*")


def expand_home(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111  (a Path would rewrite a word that is not a path)


@contextmanager
def _on_line(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"on its line {line}, {error}",)
        raise


def _expand(source: str, variables: Variables) -> list[str]:
    if source in _SCRIPT_ARGUMENTS:
        return []
    if found := OPERATOR.match(source):
        raise ValueError(
            f"{found.group()!r} needs a shell; leave out redirections, pipes and '&', "
            "since the supervisor runs the command and keeps its output (`supervisorctl logs`)"
        )
    if source[0] in "“‘–—":  # noqa: RUF001  (what web pages and word processors make of quotes and dashes)
        raise ValueError(f"{source[0]!r} is a typographic quote or dash; type a plain one")
    words = _unquote(source, variables, split=True).split(WORD_BREAK)
    return words if words == [""] and source[-1] in "'\"" else [word for word in words if word]


def _unquote(source: str, variables: Variables, *, split: bool = False, tilde: str = r"^~[^/]*") -> str:
    """With `split`, the blanks in an unquoted variable's value become word breaks."""

    def unquoted_value(match: re.Match[str]) -> str:
        value = _value(match, variables)
        return re.sub(r"\s+", WORD_BREAK, value) if split else value

    text = ""
    for piece in PIECE.finditer(source):
        content = piece[piece.lastgroup or 0]
        if piece.lastgroup == "bare":
            if content.endswith("$") and source.startswith("'", piece.end()):
                raise ValueError("$'...' needs a shell; use plain quotes")
            if piece.start() == 0:
                content = re.sub(tilde, lambda home: expand_home(home.group()), content)
            content = _EXPANSION.sub(unquoted_value, content)
        elif piece.lastgroup == "double":
            content = _EXPANSION.sub(lambda match: _value(match, variables), content)
        text += content
    return text


def _value(match: re.Match[str], variables: Variables) -> str:
    text = match[match.lastgroup or 0]
    match match.lastgroup:
        case "escaped":
            return text.strip("\n")
        case "sum":
            return _result_of_sum(text, variables)
        case "command":
            return _output_of(text, variables)
        case "unreadable":
            raise ValueError(f"{text!r} would run a command; write its result instead")
    return _parameter(text, variables)


def _parameter(text: str, variables: Variables) -> str:
    if not (parameter := _PARAMETER.fullmatch(text)):
        raise ValueError("of ${...}, only ${NAME}, ${NAME:-default} and ${NAME:+text} work without a shell")
    name, condition, alternative = parameter.groups()
    placeholder = "${" + name + "}"
    if placeholder in (PORT, PROFILE_ARGS) or name.startswith("env."):
        return placeholder
    if condition:
        is_set = bool(variables.get(name)) if ":" in condition else name in variables
        return _unquote(alternative, variables) if is_set == ("+" in condition) else variables.get(name, "")
    if name not in variables and name not in _SEARCH_PATHS:
        raise UnsetVariableError(f"the variable ${name} is not set", name)
    return variables.get(name, "")


def _result_of_sum(source: str, variables: Variables) -> str:
    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if (value := _parameter(name, variables)).isdecimal():
                return int(value)
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                return _ARITHMETIC[type(sign)](evaluate(left), evaluate(right))
        raise SyntaxError

    try:
        return str(evaluate(ast.parse(_unquote(source, variables).strip(), mode="eval").body))
    except (SyntaxError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError("$((...)) takes only whole numbers and + - * / **; write its result instead") from None


def _output_of(script: str, variables: Variables) -> str:
    """Of the commands with which a script finds its folder or counts the cores. None of them is run."""
    folder, output = Path(variables.get("PWD", ".")), ""
    for statement in statements(script):
        words = [each for word in without_detaching(statement) for each in _expand(word.source, variables)]
        if found := VARIABLE.search(" ".join(words)):
            raise ValueError(f"{found[0]} is filled in after $(...) is read; write it as ${found[0][6:-1]} there")
        match [word for word in words if word not in ("--", "-P")]:
            case ["cd", path]:
                folder = Path(os.path.normpath(folder / path))
            case ["pwd"]:
                output = str(folder)
            case ["dirname", path]:
                output = str(Path(path).parent)
            case ["realpath", path] | ["readlink", "-f", path]:
                output = os.path.realpath(folder / path)
            case ["nproc"]:
                output = str(len(os.sched_getaffinity(0)))
            case [program, *_]:
                raise ValueError(f"$({program.partition('=')[0]} ...) would run a command; write its result instead")
    return output
