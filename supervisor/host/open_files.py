"""The limit on this process's open files."""

import errno
import resource

WANTED = 8192
"""Far below the usual hard limit: children inherit it, and some close every descriptor up to it as they start."""


def raise_open_files_limit() -> int:
    """Returns the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(WANTED, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)


def is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
