"""What a llama-server command downloads, where the server keeps it, and how it is made to do nothing else."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from supervisor.engines.command import ServerCommand
from supervisor.engines.flags import OFF, flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.host.gguf import as_part, parts_of
from supervisor.host.gpu.visible import NO_GPUS
from supervisor.host.stamps import fingerprint, stamps

MODEL_URL = flag("-mu --model-url", "LLAMA_ARG_MODEL_URL")
DOCKER_REPO = flag("-dr --docker-repo", "LLAMA_ARG_DOCKER_REPO")
DRAFT_REPO = flag("-hfd -hfrd --hf-repo-draft --spec-draft-hf", "LLAMA_ARG_HFD_REPO LLAMA_ARG_SPEC_DRAFT_HF_REPO")
OFFLINE = flag("--offline", "LLAMA_OFFLINE LLAMA_ARG_OFFLINE", takes_value=False)

_NAMES_DEVICES = (
    f.DEVICE, f.DRAFT_DEVICE, f.MMPROJ_DEVICE,
    f.OVERRIDE_TENSOR, f.DRAFT_OVERRIDE_TENSOR,
)  # fmt: skip
_DEBUG = 5
"""The verbosity at which the server logs which files it writes."""
_PRESET = re.compile(r"--(?:embd|fim|gpt-oss|vision)-[\w.-]+-(?:default|spec)")
_PRESET_REPOS = "ggml-org/*"
_HUB_CACHES = (
    ("LLAMA_CACHE", ""), ("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"), ("HOME", ".cache/huggingface/hub"),
)  # fmt: skip
_URL_CACHES = (("LLAMA_CACHE", ""), ("XDG_CACHE_HOME", "llama.cpp"), ("HOME", ".cache/llama.cpp"))
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(?:mtp|dflash|eagle3|dspark)-")


class Downloads:
    """For a command that runs the server directly. The methods that return files read the disk."""

    def __init__(self, command: ServerCommand, flags: LlamaFlags) -> None:
        self._command, self._flags = command, flags
        self._presets = presets_in(flags)
        self.repos = [name.split(":")[0] for each in (f.HF_REPO, DRAFT_REPO) if (name := flags.value(each))]
        self._urls = {url: flags.value(path) for each, path in _URL_FLAGS if (url := flags.value(each))}
        named = (flags.value(each) for each in (f.HF_REPO, DRAFT_REPO, DOCKER_REPO))
        self.names = ", ".join([*filter(None, named), *self._presets, *map(_file_name, self._urls)])
        """For people, and so without a URL's password or signature. Empty if the command downloads nothing."""

    def overlaps(self, other: "Downloads") -> bool:
        """Whether both may write one file. Servers before 1.0 take no lock, and would then spoil it."""
        return not self._sources.isdisjoint(other._sources)

    @property
    def _sources(self) -> set[str]:
        from_presets = self._presets or any(repo.startswith(_PRESET_REPOS[:-1]) for repo in self.repos)
        others = (self._flags.value(DOCKER_REPO), _PRESET_REPOS if from_presets else None)
        return {*self.repos, *map(_file_name, self._urls), *filter(None, others)}

    def replaced_files(self) -> set[Path]:
        """The paths in the command that need not exist: they name a download's target, or a file of a repository."""
        flags = self._flags
        has_remote_model = self._presets or any(map(flags.value, (f.HF_REPO, MODEL_URL, DOCKER_REPO)))
        remote = {
            f.MODEL: has_remote_model,
            f.DRAFT_MODEL: flags.value(DRAFT_REPO),
            f.MMPROJ: flags.value(f.MMPROJ_URL),
        }
        names = (flags.value(path) for path, is_remote in remote.items() if is_remote)
        return {part for name in names if name for part in parts_of(self._command.resolve(name))}

    def fingerprint(self) -> str:
        """Changes whenever the files change among which the server would choose without a network."""
        repos = [*self.repos, *([_PRESET_REPOS] if self._presets else [])]
        from_urls = (part for url in self._urls for part in parts_of(self._target_of(url)))
        files = [*(file for repo in repos for file in self.cached(repo).values()), *from_urls]
        return fingerprint(files, stamps(files))

    def cached(self, repo: str) -> dict[str, Path]:
        """The whole files of the revision that the server last heard of, by their names in the repository."""
        files: dict[str, Path] = {}
        with suppress(OSError, ValueError):
            for folder in sorted(self._cache(_HUB_CACHES).glob(f"models--{repo.replace('/', '--')}")):
                for ref in sorted(folder.glob("refs/*"), key=lambda ref: ref.name != "main")[:1]:
                    snapshot = folder / "snapshots" / ref.read_text().strip()
                    files |= {str(file.relative_to(snapshot)): file for file in snapshot.rglob("*") if file.is_file()}
        return dict(sorted(files.items()))

    def has_settings_from_hub(self) -> bool:
        """A repository's preset.ini adds flags of its own, or makes the server a router that downloads on demand."""
        repo = (self._flags.value(f.HF_REPO) or "").split(":")[0]
        before_1_0 = self._cache(_URL_CACHES) / f"{repo.replace('/', '_')}_preset.ini"
        return bool(repo) and ("preset.ini" in self.cached(repo) or os.path.isfile(before_1_0))  # noqa: PTH113

    def main_model(self) -> Path | None:
        """The first file of the model, whether it is there or not. None if only the hub or the server could say."""
        flags = self._flags
        if self._presets or flags.value(DOCKER_REPO):
            return None
        if named := flags.value(f.HF_REPO):
            repo, _, quant = named.partition(":")
            files = self.cached(repo)
            return files.get(name) if (name := flags.value(f.HF_FILE)) else _model_among(files, quant)
        if url := flags.value(MODEL_URL):
            return self._target_of(url)
        return self._command.resolve(name) if (name := flags.value(f.MODEL)) else None

    def as_local_files(self) -> LlamaFlags:
        """The flags, with the path of each downloaded model in place of where it is from."""
        flags = self._flags
        draft_repo, _, quant = (flags.value(DRAFT_REPO) or "").partition(":")
        projector = self._target_of(url) if (url := flags.value(f.MMPROJ_URL)) else None
        if (repo := flags.value(f.HF_REPO)) and not flags.has(f.MMPROJ) and flags.value(f.MMPROJ_AUTO) not in OFF:
            files = self.cached(repo.partition(":")[0]).values()
            projector = projector or next((file for file in files if "mmproj" in file.name), None)
        draft = _model_among(self.cached(draft_repo), quant) if draft_repo else None
        for path, file in ((f.MODEL, self.main_model()), (f.DRAFT_MODEL, draft), (f.MMPROJ, projector)):
            flags = flags.setting(path, file.absolute()) if file else flags
        return flags

    def _target_of(self, url: str) -> Path:
        given = self._urls[url]
        return self._command.resolve(given) if given else self._cache(_URL_CACHES) / _file_name(url)

    def _cache(self, choices: tuple[tuple[str, str], ...]) -> Path:
        env = {"HOME": os.path.expanduser("~"), **self._flags.env}  # noqa: PTH111  (never raises)
        return next((self._command.resolve(env[name]) / below for name, below in choices if env.get(name)), Path())


_URL_FLAGS = ((MODEL_URL, f.MODEL), (f.MMPROJ_URL, f.MMPROJ))
"""Each with the flag that says where its file is put."""


def presets_in(flags: LlamaFlags) -> list[str]:
    """The flags, such as --fim-qwen-3b-default, that stand for a repository and its settings."""
    words = (*(word.replace("_", "-") for word in flags.args), *(f"--{key}" for key in flags.configured))
    return [word for word in words if _PRESET.fullmatch(word)]


def only_downloading(flags: LlamaFlags) -> tuple[LlamaFlags, Mapping[str, str]]:
    """The flags for a server that is ended before its load, and the variables that hide the GPUs from it."""
    quiet = flags.without(*_NAMES_DEVICES, f.RPC, f.VERBOSE, *f.TOOLS)
    quiet = quiet.setting(f.DEVICE, "none").setting(f.VERBOSITY, _DEBUG)
    # The server would exit on a device in its config.ini that it cannot see.
    hidden = {} if any(map(flags.in_config, _NAMES_DEVICES)) else NO_GPUS
    return replace(quiet, env={**quiet.env, **hidden}), hidden


def _file_name(url: str) -> str:
    return re.split("[?#]", url)[0].rpartition("/")[2]


def _model_among(files: Mapping[str, Path], quant: str) -> Path | None:
    def is_model(file: Path) -> bool:
        is_first_part = not (part := as_part(file)) or part.number == 1
        return file.suffix == ".gguf" and is_first_part and not _NOT_A_MODEL.search(file.name)

    patterns = [rf"(?i)(?:^|[-./]){re.escape(each)}[.-]" for each in ([quant] if quant else _DEFAULT_QUANTS)]
    patterns.append(rf"(?i){re.escape(quant)}[.-]")  # any file if none is named; before 1.0, also BF16 for F16
    matches = (file for pattern in patterns for name, file in files.items() if re.search(pattern, name))
    return next(filter(is_model, matches), None)
