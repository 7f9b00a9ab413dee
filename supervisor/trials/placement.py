"""Asks llama.cpp's own `llama-fit-params` where the layers should go."""

import shlex
from collections.abc import Mapping

from supervisor.core.quantities import MIB
from supervisor.core.spec import UnitSpec
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.host.process import Command, output_of

# It rejects the flags that only the server has, so it gets just those that affect memory.
_MEMORY_FLAGS = (
    *(f.MODEL, f.HF_REPO, f.CONTEXT, f.BATCH, f.UBATCH, f.PARALLEL, f.DEVICE),
    *(f.FLASH_ATTENTION, f.CACHE_TYPE_K, f.CACHE_TYPE_V, f.SPLIT_MODE),
)


async def fitted_placement(spec: UnitSpec, leave_free: int, confining_env: Mapping[str, str]) -> list[str] | None:
    """`-ngl`, and `-ts` and `-ot` where needed. None if the tool is not beside the server, or finds no way."""
    engine = LlamaEngine(spec)
    server = engine.command.locate(engine.command.executable) if engine.launcher else None
    if not server or not (tool := server.resolve().with_name("llama-fit-params")).exists():
        return None
    given = [word for each in _MEMORY_FLAGS if (value := engine.flags.value(each)) for word in (each.name, value)]
    env = dict(engine.flags.without(*f.PLACEMENT).env) | dict(confining_env) | spec.env
    output = await output_of(Command([str(tool), *given, "--fit-target", str(leave_free // MIB)], env, spec.cwd))
    answers = [line for line in output.splitlines() if line.startswith("-c ")]
    return list(LlamaFlags(shlex.split(answers[-1])).without(f.CONTEXT).args) if answers else None
