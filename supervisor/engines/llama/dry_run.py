"""Estimates a command's GPU memory with the dry run that llama-server makes before it loads a model.

The server sees no GPU, so it takes nothing from a unit that runs. It gets only the flags that decide its size, so it
writes to no file of the unit's and calls no other machine. It is killed before the load.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from supervisor.core.profile import Traits
from supervisor.core.sizes import Buffers, Sizes
from supervisor.engines.flags import OFF, ON, Flag, flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.placement import Placement, place
from supervisor.engines.llama.size_lines import SizeReader
from supervisor.engines.logline import Framing, strip_ansi
from supervisor.host.gguf import parts_of, read_header
from supervisor.host.gpu.visible import NO_GPUS
from supervisor.host.process import Command, spawn

_SIZE_FLAGS = (
    f.CONTEXT, f.BATCH, f.UBATCH, f.PARALLEL, f.KV_UNIFIED, f.CONTEXT_PER_SLOT, f.FLASH_ATTENTION,
    flag("--swa-full", "LLAMA_ARG_SWA_FULL", takes_value=False),
    f.EMBEDDINGS, f.RERANKING, f.POOLING,
    flag("--attention"),
    flag("--override-kv"),
)  # fmt: skip
_MODEL_FLAGS = (f.CACHE_TYPE_K, f.CACHE_TYPE_V, f.SHARDS, f.IMAGE_MAX_TOKENS)
_DRAFT_FLAGS = {
    f.MODEL: f.DRAFT_MODEL,
    f.GPU_LAYERS: f.DRAFT_GPU_LAYERS,
    f.OVERRIDE_TENSOR: f.DRAFT_OVERRIDE_TENSOR,
    f.CACHE_TYPE_K: flag("-ctkd --cache-type-k-draft --spec-draft-type-k", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K"),
    f.CACHE_TYPE_V: flag("-ctvd --cache-type-v-draft --spec-draft-type-v", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"),
}
"""The draft model's flag for each of the main model's."""
_OWN_ARGS = ("-dev", "none", "--fit", "on", "-lv", "5", "--no-warmup", "--host", "127.0.0.1", "--port", "0")
_OWN_ENV = NO_GPUS | {"XDG_CONFIG_HOME": os.devnull, "LLAMA_ARG_LOG_FILE": os.devnull}
"""What the unit has in a config.ini is passed on as flags, as far as it is wanted."""
PROJECTOR_BUFFERS = 0.5
"""As a share of its weights, for a build whose dry run leaves the projector out."""


@dataclass(frozen=True)
class LlamaDryRun:
    command: Command
    placement: Placement
    has_kv_on_gpu: bool
    least_context: int
    """The -c of a second dry run, which shows how far the compute buffer shrinks with the context."""
    projector: int = 0
    """The bytes of its file, if it goes on a GPU."""
    other: int = 0
    draft: "LlamaDryRun | None" = None

    async def sizes(self, owner: str) -> Sizes:
        reader = await _read_log(self.command, owner)
        least_context = replace(self.command, argv=[*self.command.argv, f.CONTEXT.name, str(self.least_context)])
        if not ((sizes := reader.on_cpu()) and (least := (await _read_log(least_context, owner)).on_cpu())):
            raise ValueError("its dry run gave no figures")
        other = self.other + (0 if reader.projector else round(self.projector * (1 + PROJECTOR_BUFFERS)))
        if self.draft:
            draft = await self.draft.sizes(owner)
            other += sum(draft.needed(draft.context, draft.ubatch))
        whole = sizes.devices[0]
        least_compute = min(least.devices[0].compute * sizes.ubatch // least.ubatch, whole.compute)
        whole = msgspec.structs.replace(whole, least_compute=least_compute)
        return msgspec.structs.replace(sizes, devices=(self._on_gpus(whole, other),))

    def _on_gpus(self, whole: Buffers, other: int) -> Buffers:
        share = self.placement.share_of_layers * self.has_kv_on_gpu
        return msgspec.structs.replace(
            whole,
            weights=self.placement.weights,
            kv=round(whole.kv * share),
            growing_kv=round(whole.growing_kv * share),
            other=whole.other + other + self.placement.largest_on_cpu,
        )


async def _read_log(command: Command, owner: str) -> SizeReader:
    reader, framing = SizeReader(), Framing()
    async with spawn(command, owner) as child:
        async for lines in child.lines():
            for line in lines:
                reader.read(framing.split(strip_ansi(line))[0])
                if reader.has_dry_run:
                    return reader
    raise ValueError("the server ended before its dry run did; start the unit to see why")


def plan_dry_run(server: Command, flags: LlamaFlags) -> LlamaDryRun:
    """`server` is the bare program. Blocks. Raises OSError, or ValueError for a model that is not valid GGUF."""
    folder = Path(server.cwd or ".")
    passed_on = _only(flags, f.MODEL, *_MODEL_FLAGS)
    projector = None if flags.value(f.MMPROJ_OFFLOAD) in OFF else flags.value(f.MMPROJ)
    if projector:
        passed_on += [f.MMPROJ.name, projector]
    draft = None
    if not flags.has(f.DRAFT_MODEL):
        passed_on += _only(flags, f.SPECULATION) if "mtp" in (flags.value(f.SPECULATION) or "") else []
    elif flags.value(f.DRAFT_DEVICE) != "none":
        given = ((main.name, flags.value(own)) for main, own in _DRAFT_FLAGS.items())
        its_flags = [word for name, value in given if value for word in (name, value)]
        draft = plan_dry_run(server, LlamaFlags(_only(flags, *_SIZE_FLAGS) + its_flags))
    argv = [*server.argv, *_only(flags, *_SIZE_FLAGS), *passed_on, *_OWN_ARGS]
    env = {name: value for name, value in server.env.items() if not name.startswith("LLAMA_")} | _OWN_ENV
    traits = flags.traits(Traits())
    headers = [read_header(part) for part in parts_of(folder / (flags.value(f.MODEL) or ""))]
    tensors = {name: size for header in headers for name, size in header.tensors.items()}
    return LlamaDryRun(
        replace(server, argv=argv, env=env),
        place(tensors, flags, has_output=not headers[0].figure("pooling_type")),
        least_context=traits.ubatch or f.DEFAULT_UBATCH,
        has_kv_on_gpu=not flags.has(f.NO_KV_OFFLOAD),
        projector=(folder / projector).stat().st_size if projector else 0,
        other=sum((folder / adapter).stat().st_size for adapter in flags.items(f.LORA)) + traits.expert_cache,
        draft=draft,
    )


def _only(flags: LlamaFlags, *wanted: Flag) -> list[str]:
    """Those settings as arguments, wherever the command has them from."""
    args: list[str] = []
    for each in wanted:
        if (value := flags.value(each)) is not None:
            args += [each.name, value] if each.takes_value else [each.name] if value in ON else each.negations[:1]
    return args
