"""Reads from llama.cpp's log what a load takes on each device, and how much of that grows with the context."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from supervisor.core.quantities import MIB
from supervisor.core.sizes import Buffers, Sizes
from supervisor.engines.logline import decimal

SCRATCH_PER_TOKEN = 128 << 10
"""CUDA's pool, which grows during the first long prompt. Dense models take a quarter of this, and others half."""
GPU_ROW = r"\| +- (\S+) .*\| *\d+ = *(\d+) \+ \( *\d+ = *(\d+) \+ *(\d+) \+ *(\d+)\)"
"""A GPU's row in a memory breakdown: its name, and the MiB that are free and that weights, KV and compute take."""
LOADING_DRAFT = r"loading draft model|creating \w+ draft context"
MEBIBYTES = r"(\d{1,12}(?:[.,]\d+)?) Mi?B"
FLASH_ATTENTION_OFF = r"Flash Attention (?!over ).*set to disabled"
_TOTAL = re.compile(r"projected to use (\d+) MiB")
_PROJECTED_DRAFT, _REAL_DRAFT = re.compile(r"data for the extra model"), re.compile(LOADING_DRAFT)
_F16, _F32 = 2, 4


class _Row(NamedTuple):
    free: int
    weights: int
    kv: int
    compute: int


class SizeReader:
    """The figures are those of the dry run with which `--fit` begins. The real load adds what it leaves unsaid."""

    def __init__(self) -> None:
        self.has_dry_run = False
        """The dry run of the command as it is written is over."""
        self.projector = 0
        self._figures: dict[str, int] = {}
        self._rows: dict[str, _Row] = {}
        self._host = _Row(0, 0, 0, 0)
        self._host_compute = 0
        self._draft = 0
        self._is_about_draft = False
        self._has_flash_attention = True
        self._has_full_windows = False
        self._cells = 0
        self._cache_grows = False
        self._growing_in_all = 0
        self._growing_by_device = Counter[str]()

    def read(self, text: str) -> None:
        if not self.has_dry_run and (total := _TOTAL.search(text)):
            self._end_dry_run(int(total[1]) * MIB)
        elif (_REAL_DRAFT if self.has_dry_run else _PROJECTED_DRAFT).search(text):
            self._is_about_draft = True
        for phrase, pattern, handle in () if self._is_about_draft else _RULES:
            if phrase in text and (found := pattern.search(text)):
                handle(self, found)

    def on_gpus(self) -> Sizes | None:
        """For a server that saw GPUs."""
        rows = {name: row for name, row in self._rows.items() if row.weights or row.kv or row.compute}
        others = [self.projector + self._draft, *[0] * len(rows)]
        devices = [self._buffers(row, self._growing_kv(name), others[n]) for n, (name, row) in enumerate(rows.items())]
        return self._sizes(devices, tuple(row.free for row in rows.values())) if rows else None

    def on_cpu(self) -> Sizes | None:
        """For a server that saw no GPU. Its row would count the compute buffer once for each backend."""
        row = self._host._replace(compute=self._host_compute)
        growing = min(self._growing_in_all, row.kv)
        return self._sizes([self._buffers(row, growing, self.projector + self._draft)], ()) if row.compute else None

    def _sizes(self, devices: list[Buffers], free: tuple[int, ...]) -> Sizes | None:
        context, ubatch, trained = map(self._figures.get, ("n_ctx_seq", "n_ubatch", "n_ctx_train"))
        return Sizes(context, ubatch, tuple(devices), free, trained, SCRATCH_PER_TOKEN) if context and ubatch else None

    def _buffers(self, row: _Row, growing_kv: int, other: int) -> Buffers:
        """Attention keeps a mask, and without flash attention a score for each head, for every pair of tokens."""
        figure, keeps_all_logits = Counter(self._figures), "n_outputs_max" not in self._figures
        logits = _F32 * figure["n_vocab"] * figure["n_ubatch"] * keeps_all_logits
        least = logits if logits < row.compute + MIB else 0
        if self._has_flash_attention:
            # Before 1.0 there is a second mask in F32, which counts unless the logits are larger.
            per_pair = _F16 + _F32 * (keeps_all_logits and least < row.compute / 2)
            per_pair *= 2 if self._has_full_windows else 1
        else:
            per_pair = _F32 + _F32 * figure["n_head"]
        pairs = max(figure["n_ctx_seq"] * figure["n_ubatch"], 1)
        # Some of that may share its place, or be on another device.
        growing = min(per_pair, (row.compute + MIB) // pairs // _F16 * _F16) * pairs
        return Buffers(row.weights, row.kv, row.compute, other, growing_kv, min(growing, row.compute), least)

    def _growing_kv(self, device: str) -> int:
        """A failed load names the caches of some devices only. The others' fixed ones are in step with their layers."""
        row, known = self._rows[device], self._growing_by_device
        if self._has_full_windows:
            return row.kv
        if device in known:
            return min(known[device], row.kv)
        if self._growing_in_all:
            rows = list(self._rows.values())
            fixed = sum(each.kv for each in (*rows, self._host)) - self._growing_in_all
        else:
            rows = [each for name, each in self._rows.items() if name in known]
            fixed = sum(each.kv for each in rows) - sum(known[name] for name in self._rows)
        share = max(fixed, 0) * row.weights // max(sum(each.weights for each in rows), 1)
        return max(row.kv - share, 0)

    def _end_dry_run(self, total: int) -> None:
        """The draft's own rows may count weights that it shares, so it is what the total has beyond the model's."""
        own = sum(row.weights + row.kv + row.compute for row in self._rows.values() or [self._host])
        self._draft = max(total - own, 0) if self._is_about_draft else 0
        self.has_dry_run, self._is_about_draft = True, False

    def _on_figure(self, found: re.Match[str]) -> None:
        self._figures[found[1]] = max(map(int, re.findall(r"\d{1,9}", found[2])))

    def _on_gpu_row(self, found: re.Match[str]) -> None:
        if not self.has_dry_run:
            self._rows[found[1]] = _Row(*(int(size) * MIB for size in found.groups()[1:]))

    def _on_device(self, found: re.Match[str]) -> None:
        """Before 1.0 the dry run really allocates a recurrent state, so its row has too little free."""
        if self.has_dry_run and (row := self._rows.get(found[1])):
            self._rows[found[1]] = row._replace(free=int(found[2]) * MIB)

    def _on_host_row(self, found: re.Match[str]) -> None:
        if not self.has_dry_run:
            self._host = _Row(0, *(int(size) * MIB for size in found.groups()))

    def _on_host_compute(self, found: re.Match[str]) -> None:
        self._host_compute = _bytes(found[1])

    def _on_context(self, _: re.Match[str]) -> None:
        self._cells, self._cache_grows = 0, True
        self._growing_by_device.clear()
        if not self.has_dry_run:
            self._growing_in_all = 0

    def _on_cache(self, found: re.Match[str]) -> None:
        """A window that is as long as the context shrinks with it."""
        self._cells = self._cells or int(found[1])
        self._cache_grows = int(found[1]) >= self._cells

    def _on_cache_size(self, found: re.Match[str]) -> None:
        if self._cache_grows and not self.has_dry_run:
            self._growing_in_all += _bytes(found[1])
        self._cache_grows = False  # a recurrent state may follow

    def _on_cache_buffer(self, found: re.Match[str]) -> None:
        if self._cache_grows and self.has_dry_run:
            self._growing_by_device[found[1].partition("[")[0]] += _bytes(found[2])

    def _on_full_windows(self, _: re.Match[str]) -> None:
        self._has_full_windows = True

    def _on_failure(self, found: re.Match[str]) -> None:
        if self._cache_grows:
            self._growing_by_device[found[1].partition("[")[0]] += int(found[2])

    def _on_no_flash_attention(self, _: re.Match[str]) -> None:
        self._has_flash_attention = False

    def _on_projector(self, found: re.Match[str]) -> None:
        self.projector = _bytes(found[1])


def _bytes(mebibytes: str) -> int:
    return round(decimal(mebibytes) * MIB)


_FIGURES = "n_ctx_seq|n_ctx_train|n_ubatch|n_head|n_vocab|n_outputs_max"
_TABLE: tuple[tuple[str, str, Callable[[SizeReader, re.Match[str]], None]], ...] = (
    (": n_", rf"^(?:print_info|llama_context): ({_FIGURES}) += (\[?\d.*)", SizeReader._on_figure),
    ("breakdown_print", GPU_ROW, SizeReader._on_gpu_row),
    ("breakdown_print", r"- Host +\| +\d+ = *(\d+) \+ *(\d+) \+ *(\d+)", SizeReader._on_host_row),
    ("using device", r"using device (\S+) .* - (\d{1,12}) MiB free", SizeReader._on_device),
    ("CPU compute buffer", rf"size = *{MEBIBYTES}", SizeReader._on_host_compute),
    ("constructing llama_context", r"", SizeReader._on_context),
    (" cache, size =", r"creating .* size = (\d+) cells", SizeReader._on_cache),
    (" cells,", rf"^llama_kv_cache\w*: size = *{MEBIBYTES}", SizeReader._on_cache_size),
    ("KV buffer size", rf"(\S+) KV buffer size = *{MEBIBYTES}", SizeReader._on_cache_buffer),
    ("using full-size SWA cache", r"", SizeReader._on_full_windows),
    ("failed to allocate", r"allocate (\S+) buffer of size (\d{1,20})", SizeReader._on_failure),
    (
        "disabled",
        rf"flash_attn += disabled|{FLASH_ATTENTION_OFF}",
        SizeReader._on_no_flash_attention,
    ),
    ("usage of mmproj is", MEBIBYTES, SizeReader._on_projector),
)
_RULES = tuple((phrase, re.compile(pattern), handle) for phrase, pattern, handle in _TABLE)
