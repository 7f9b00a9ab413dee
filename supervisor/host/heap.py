"""Keeps the daemon's memory level over weeks. glibc keeps what is freed, in a heap of its own for each thread."""

import ctypes

import anyio

M_ARENA_MAX = -8
TRIM_EVERY = 30.0
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def use_one_heap() -> None:
    """Call it before any thread starts. Ours are short-lived, and would each leave a few MiB in another heap."""
    if _IS_GLIBC:
        _libc.mallopt(M_ARENA_MAX, 1)


async def keep_trimming_heap() -> None:
    while _IS_GLIBC:
        await anyio.sleep(TRIM_EVERY)
        _libc.malloc_trim(0)
