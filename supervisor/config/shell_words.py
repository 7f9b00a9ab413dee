"""Splits a shell script into statements, and those into words that still have their quotes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

WORD_BREAK = "\0"
IN_BRACES = r"(?:[^{}\n]|\{[^{}\n]*\})*"


def _in_parentheses(depth: int) -> str:
    nested = rf"|\({_in_parentheses(depth - 1)}\)" if depth else ""
    return rf"(?:[^()\n]{nested})*+"


IN_PARENTHESES = _in_parentheses(4)
PIECE = re.compile(
    rf"""
      (?P<continuation> \\[ \t]*\n | (?<=\s)\\[ \t]+\#[^\n]*\n )
    | (?P<end>          \n | ; | && | \|\|[ \t]*exit\b[ \t\d]* )
    | (?P<space>        [^\S\n]+ )
    | (?P<background>   &(?=\s) )
    | '(?P<single>      [^']* )'
    | "(?P<double>      (?:\$\({IN_PARENTHESES}\) | [^"\\] | \\.)*+ )"
    | \\(?P<escaped>    . )
    | (?P<bare>         (?:\$\{{{IN_BRACES}\}} | \$\({IN_PARENTHESES}\) | [^\s'"\\;&] | &(?![&\s]))+ )
    | (?P<unclosed>     ['"] )
    """,
    re.VERBOSE | re.DOTALL,
)
OPERATOR = re.compile(r"[|&]$|\||\d?>|&>|<(?![|\w/]+>)")
_ONLY_DETACHES = re.compile(
    r"""(?:
          [\d&]?>>?\0?[^\0]+\0
        | <\0?/dev/null\0
        | \|\0?(?:&\0)?tee\0(?:-a\0)?[^\0]+\0
    )*+ (?:&\0(?:disown\0)?)?""",
    re.VERBOSE,
)


class Word(NamedTuple):
    source: str
    line: int


def statements(text: str) -> Iterator[list[Word]]:
    """Raises ValueError. No error quotes a word, which may be a secret."""
    if WORD_BREAK in text:
        raise ValueError("it holds a NUL character")
    words: list[Word] = []
    word, at, continued, line, word_line = "", 0, False, 1, 1
    text += "\n\n"
    while at < len(text):
        if not word and text[at] == "#":
            # A flag that is commented out between two continued lines does not end the command.
            at = text.index("\n", at) + continued
            line += continued
            continue
        piece = PIECE.match(text, at)
        assert piece
        kind, at = piece.lastgroup, piece.end()
        if kind == "unclosed":
            raise ValueError(f"a quote on its line {line} is never closed")
        if piece.group() == ";" and word and words and words[-1].source.startswith("--") and not text[at].isspace():
            kind = "bare"  # as in `--samplers top_k;top_p`
        if word and kind in ("end", "space", "background"):
            words.append(Word(word, word_line))
            word = ""
        if kind not in ("end", "space", "continuation"):
            word, word_line = word + piece.group(), word_line if word else line
        line += piece.group().count("\n")
        continued = kind == "continuation" or (continued and kind == "space")
        if words and kind == "end":
            yield words
            words = []


def without_detaching(statement: Sequence[Word]) -> Sequence[Word]:
    """Drops an ending that only sends the output to a file, or the command to the background."""
    start = next((at for at, word in enumerate(statement) if OPERATOR.match(word.source)), len(statement))
    ending = "".join(word.source + WORD_BREAK for word in statement[start:])
    return statement[:start] if start and _ONLY_DETACHES.fullmatch(ending) else statement
