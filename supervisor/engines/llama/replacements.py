"""What to write in place of a flag that a build does not have."""

from difflib import get_close_matches

from supervisor.engines.llama.build import Build

LOAD_MODES = {
    "--mmap": "mmap",
    "--no-mmap": "none",
    "--mlock": "mmap+mlock",
    **dict.fromkeys(("-dio", "--direct-io"), "dio"),
    **dict.fromkeys(("-ndio", "--no-direct-io"), "auto"),
}
"""Flags that --load-mode replaced. --help no longer lists them."""


def replacement(name: str, build: Build) -> str:
    if name.endswith("=") and name[:-1] in build.flags:
        return f"Write {name[:-1]} and its value with a space between."
    if name in LOAD_MODES and "--load-mode" in build.flags:
        return f"In place of {name}, use --load-mode {LOAD_MODES[name]}."
    meant = build.successors.get(name) or _misspelt(name, build.flags)
    return f"In place of {name}, try {meant}." if meant else f"Remove {name}."


def _misspelt(name: str, known: frozenset[str]) -> str | None:
    """The known flag closest to `name`. Shared dashes and a shared "no-" do not count as similarity."""
    prefix = "--no-" if name.startswith("--no-") else ""
    stems = {flag.removeprefix(prefix).lstrip("-"): flag for flag in sorted(known) if flag.startswith(prefix)}
    stem = name.removeprefix(prefix).lstrip("-").replace("_", "-")
    return next((stems[close] for close in get_close_matches(stem, stems, 1, 0.85)), None)
