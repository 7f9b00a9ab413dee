"""Reads a command as written in a shell script, without running a shell."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from supervisor.config.tables import UnsetVariableError
from supervisor.core.spec import PORT, PROFILE_ARGS

_IN_BRACES = r"(?:[^{}\n]|\{[^{}\n]*\})*"
_PIECE = re.compile(
    rf"""
      (?P<continuation> \\[ \t]*\n | (?<=\s)\\[ \t]+\#[^\n]*\n )
    | (?P<end>          \n | ; | && | \|\|[ \t]*exit\b[ \t\d]* )
    | (?P<space>        [^\S\n]+ )
    | '(?P<single>      [^']* )'
    | "(?P<double>      (?:[^"\\]|\\.)* )"
    | \\(?P<escaped>    . )
    | (?P<bare>         (?:\$\{{{_IN_BRACES}\}} | [^\s'"\\;&] | &(?!&))+ )
    | (?P<unclosed>     ['"] )
    """,
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = re.compile(
    rf"""
      \\(?P<escaped>    [$`"\\\n] )
    | (?P<substitution> \$\( | ` )
    | \$(?P<plain>      [A-Za-z_]\w* | [@*\d] )
    | \$\{{(?P<braced>  {_IN_BRACES} )\}}
    """,
    re.VERBOSE,
)
_PARAMETER = re.compile(r"(env\..*|\w+)(?:(:?[-+])(.*))?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATOR = re.compile(r"[|&]$|\||\d?>|&>|<(?![|\w/]+>)")
_SCRIPT_ARGUMENTS = ("$@", '"$@"', "$*", '"${@}"')
_IGNORED_COMMANDS = ("set", "echo", "clear")
_SEARCH_PATHS = ("PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
"""Scripts append to these variables, so an unset one is not an error."""
_WORD_BREAK = "\0"


@dataclass
class Script:
    argv: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: Path | None = None


def read_script(text: str, environ: Mapping[str, str]) -> Script:
    """Raises ValueError for whatever only a shell could do. `${PORT}`, `${PROFILE_ARGS}` and `${env.X}` are kept."""
    script, variables = Script(), dict(environ)
    for line, statement in _statements(text):
        if statement[0] in _IGNORED_COMMANDS:
            continue
        if script.argv and not statement[0].startswith("-"):
            raise ValueError(
                f"there is a second command on its line {line}; end the line before it with a backslash, "
                "or put the commands in a script of their own"
            )
        _run(statement, script, variables, environ)
    if not script.argv:
        raise ValueError("there is no command in it")
    return script


def read_words(text: str, environ: Mapping[str, str]) -> list[str]:
    return [word for _, statement in _statements(text) for source in statement for word in _expand(source, environ)]


def _run(statement: list[str], script: Script, variables: dict[str, str], environ: Mapping[str, str]) -> None:
    exported = statement[0] == "export"
    assigned: dict[str, str] = {}
    while statement and not script.argv:
        if _ASSIGNMENT.match(statement[0]):
            name, _, source = statement[0].partition("=")
            if source.startswith("("):
                raise ValueError(f"the array {name} needs a shell; write its words in the command itself")
            assigned[name] = _unquote(source, variables | assigned, tilde=r"(?:^|(?<=:))~[^/:]*")
        elif statement[0] not in ("export", "exec") and not _is_plain_env(statement):
            break
        statement = statement[1:]
    words = [word for source in statement for word in _expand(source, variables)]
    if exported or not words:
        inherited = {name: value for name, value in assigned.items() if exported or name in {*environ, *script.env}}
        script.env |= inherited | {name: variables[name] for name in words if name in variables}
        variables |= assigned
    elif words[0] == "cd" and len(words) == 2:
        script.cwd = Path(script.cwd or ".", words[1])
        variables["PWD"] = os.path.normpath(Path(variables.get("PWD", "."), words[1]))
    elif words[0] in ("source", ".", "if", "for", "while", "ulimit"):
        raise ValueError(f"{words[0]!r} needs a shell; put the lines in a script and give that script {PORT}")
    else:
        script.env |= assigned
        script.argv += words


def _is_plain_env(statement: list[str]) -> bool:
    return statement[0] == "env" and len(statement) > 1 and not statement[1].startswith("-")


def _statements(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each statement's line number and still-quoted words. Errors quote no word, which may be a secret."""
    if _WORD_BREAK in text:
        raise ValueError("it holds a NUL character")
    words: list[str] = []
    word, at, continued, line, first_line = "", 0, False, 1, 1
    text += "\n\n"
    while at < len(text):
        if not word and text[at] == "#":
            # A flag that is commented out between two continued lines does not end the command.
            at = text.index("\n", at) + continued
            line += continued
            continue
        piece = _PIECE.match(text, at)
        assert piece
        kind, at = piece.lastgroup, piece.end()
        if kind == "unclosed":
            raise ValueError(f"a quote on its line {line} is never closed")
        if piece.group() == ";" and word and words and words[-1].startswith("--") and not text[at].isspace():
            kind = "bare"  # as in `--samplers top_k;top_p`
        first_line = first_line if words or word else line
        line += piece.group().count("\n")
        if kind in ("end", "space"):
            words += [word] if word else []
            word = ""
        elif kind != "continuation":
            word += piece.group()
        continued = kind == "continuation" or (continued and kind == "space")
        if words and kind == "end":
            yield first_line, words
            words = []


def _expand(source: str, variables: Mapping[str, str]) -> list[str]:
    if source in _SCRIPT_ARGUMENTS:
        return []
    if operator := _OPERATOR.match(source):
        raise ValueError(
            f"{operator.group()!r} needs a shell; leave out redirections, pipes and '&', "
            "since the supervisor runs the command and keeps its output (`supervisorctl logs`)"
        )
    if source[0] in "“‘–—":  # noqa: RUF001  (what web pages and word processors make of quotes and dashes)
        raise ValueError(f"{source[0]!r} is a typographic quote or dash; type a plain one")
    words = _unquote(source, variables, split=True).split(_WORD_BREAK)
    return words if words == [""] and source[-1] in "'\"" else [word for word in words if word]


def _unquote(source: str, variables: Mapping[str, str], *, split: bool = False, tilde: str = r"^~[^/]*") -> str:
    """With `split`, the blanks in an unquoted variable's value become word breaks."""

    def unquoted_value(match: re.Match[str]) -> str:
        value = _value(match, variables)
        return re.sub(r"\s+", _WORD_BREAK, value) if split else value

    text = ""
    for piece in _PIECE.finditer(source):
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


def _value(match: re.Match[str], variables: Mapping[str, str]) -> str:
    if match["escaped"]:
        return match["escaped"].strip("\n")
    if match["substitution"]:
        raise ValueError(f"{match['substitution']!r} would run a command; write its result instead")
    if not (parameter := _PARAMETER.fullmatch(match["plain"] or match["braced"])):
        raise ValueError("of ${...}, only ${NAME}, ${NAME:-default} and ${NAME:+text} work without a shell")
    name, operator, alternative = parameter.groups()
    placeholder = "${" + name + "}"
    if placeholder in (PORT, PROFILE_ARGS) or name.startswith("env."):
        return placeholder
    if operator:
        is_set = bool(variables.get(name)) if ":" in operator else name in variables
        return _unquote(alternative, variables) if is_set == ("+" in operator) else variables.get(name, "")
    if name not in variables and name not in _SEARCH_PATHS:
        raise UnsetVariableError(f"the variable ${name} is not set", name)
    return variables.get(name, "")


def expand_home(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111  (a Path would rewrite a word that is not a path)
