"""Exit codes."""

import sys
from typing import NoReturn

FAILED, USAGE, UNIT_FAILED, NOT_FOUND = 1, 2, 3, 4


def fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)
