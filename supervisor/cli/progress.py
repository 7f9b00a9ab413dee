"""Says on stderr what a slow verb is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from supervisor.cli.show import printable


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a text: in one updating line on a terminal, else as a new line."""
    if not sys.stderr.isatty():
        yield lambda text: print(printable(text), file=sys.stderr)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as line:
        yield lambda text: line.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))
