"""Which of a model's weights a command puts on the GPUs. A dry run that sees no GPU cannot say."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags

_LAYER = re.compile(r"blk\.(\d+)\.")
_INPUTS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
_EXPERTS = r"\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps"
_FEED_FORWARD = r"\.ffn_(?:up|down|gate)\."


class Placement(NamedTuple):
    weights: int
    """Bytes on the GPUs."""
    share_of_layers: float
    """Each layer has its KV cache beside it."""
    largest_on_cpu: int
    """The bytes of the largest tensor that stays in RAM, and is copied to a GPU for each batch of a prefill."""


def place(tensors: Mapping[str, int], flags: LlamaFlags, *, has_output: bool) -> Placement:
    """`tensors` has the bytes of each by name. -ngl counts from the output backwards; the input is never on a GPU."""
    if has_output and "output.weight" not in tensors:
        tensors = {**tensors, "output.weight": tensors.get("token_embd.weight", 0)}
    numbers = {name: int(found[1]) for name in tensors if (found := _LAYER.match(name))}
    layers, asked = max(numbers.values(), default=0) + 1, flags.number(f.GPU_LAYERS)
    first_on_gpu = 0 if asked is None or asked < 0 else max(layers + 1 - asked, 0)
    overrides = _overrides(flags)

    def is_on_gpu(name: str) -> bool:
        overridden = (device != "CPU" for pattern, device in overrides if pattern.search(name))
        return next(overridden, numbers.get(name, layers) >= first_on_gpu and not name.startswith(_INPUTS))

    on_gpu = set(filter(is_on_gpu, tensors))
    largest_on_cpu = max((tensors[name] for name in numbers.keys() - on_gpu), default=0)
    return Placement(sum(tensors[name] for name in on_gpu), max(layers - first_on_gpu, 0) / layers, largest_on_cpu)


def _overrides(flags: LlamaFlags) -> list[tuple[re.Pattern[str], str]]:
    """Patterns of tensors, each with its device. The first that matches a tensor places it."""
    overrides = []
    for pattern, _, device in (rule.partition("=") for rule in flags.items(f.OVERRIDE_TENSOR)):
        with suppress(re.error):  # the server's to report
            overrides.append((re.compile(pattern), device))
    if flags.has(f.CPU_MOE):
        overrides.append((re.compile(_EXPERTS), "CPU"))
    for flag, tensors in ((f.N_CPU_MOE, _EXPERTS), (f.N_CPU_FFN, _FEED_FORWARD)):
        if first_layers := "|".join(map(str, range(min(flags.number(flag) or 0, 1000)))):
            overrides.append((re.compile(rf"blk\.(?:{first_layers}){tensors}"), "CPU"))
    return overrides
