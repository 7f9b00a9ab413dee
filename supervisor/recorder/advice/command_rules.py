"""Rules that need only the command and the machine."""

import re

from supervisor.core.quantities import format_size
from supervisor.engines.flags import OFF
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.replacements import replacement
from supervisor.recorder.advice.facts import Advice, Facts

BYTES_PER_FLOAT = 4
NONEXISTENT_FLAGS = {
    "--max-tokens": "-n",
    "--stop": "-r, or the request field stop",
    "--llama-fit-dry-run": "the program llama-fit-params",
    "--kv-cache-dtype": "-ctk and -ctv",
}
NONEXISTENT_VARIABLES = {"LLAMA_SET_ROPE": "--rope-scaling and --rope-scale"}
NONEXISTENT_CACHE_TYPES = ("turbo3", "iso3")


def too_many_threads(facts: Facts) -> Advice | None:
    asked = {flag.name: facts.flags.number(flag) or 0 for flag in (f.THREADS, f.THREADS_BATCH)}
    if not facts.cores or not (over := [name for name, threads in asked.items() if threads > facts.cores]):
        return None
    return Advice(
        "There are more threads than physical cores, so they wait for each other.",
        f"{' '.join(f'{name} {asked[name]}' for name in over)} on {facts.cores} physical cores",
        f"Set {' '.join(f'{name} {facts.cores}' for name in over)}, or fewer.",
    )


def large_ubatch(facts: Facts) -> Advice | None:
    ubatch, model = facts.traits.ubatch or 0, facts.model
    if ubatch <= f.DEFAULT_UBATCH or not facts.gpus or not model.layers or _moves_tensors(facts):
        return None
    weights = model.size * (model.layers - _layers_on_cpu(facts)) // model.layers
    room = max(sum(gpu.total for gpu in facts.gpus) - weights, 0)
    buffer = ubatch * _compute_bytes_per_token(facts)
    if buffer <= room / 2:
        return None
    return Advice(
        "The micro-batch's compute buffer leaves too little GPU memory for the context.",
        f"-ub {ubatch} needs about {format_size(buffer)}, and the weights leave {format_size(room)}",
        f"Lower -ub; the default is {f.DEFAULT_UBATCH}.",
    )


def first_layers_experts(facts: Facts) -> Advice | None:
    moved, layers = facts.flags.number(f.N_CPU_MOE) or 0, facts.model.layers
    if moved <= 0 or 0 < layers <= moved or not (facts.gpus and facts.model.has_experts):
        return None
    last = "|".join(map(str, range(layers - moved, layers)[-256:])) or f"<the last {moved} layers>"
    return Advice(
        "--n-cpu-moe moves the experts of the first layers to the CPU; moving the last ones can be quicker.",
        f"--n-cpu-moe {moved}" + (f" of {layers} layers" if layers else ""),
        rf"Try -ot 'blk\.({last})\.ffn_.*_exps=CPU' in place of --n-cpu-moe, and compare with `report --by flags`.",
    )


def flash_attention_off(facts: Facts) -> Advice | None:
    setting, build = facts.flags.value(f.FLASH_ATTENTION), facts.build
    message = "Flash attention is off, so long prompts take more time and memory."
    if setting in OFF:
        return Advice(message, f"-fa is {setting}", "Set -fa auto.")
    if warning := facts.load_warning("flash_attention_off"):
        return Advice(message, warning, "Give -ctk and -ctv the same type, or choose another device with -dev.")
    if setting is None and facts.gpus and build and "-fa" in build.flags - build.flags_with_values:
        return Advice(message, "this build leaves it off unless asked", "Add -fa.")
    return None


def i_quant_on_cpu(facts: Facts) -> Advice | None:
    reasons = (
        _layers_on_cpu(facts) and f"-ngl leaves out {_layers_on_cpu(facts)} layers",
        _moves_tensors(facts) and "the command moves tensors to the CPU",
        facts.load_warning("cpu_fallback"),
        not facts.flags.has(f.NO_KV_OFFLOAD) and facts.load_warning("cpu_offload"),
        not facts.gpus and "it has no GPU",
    )
    if not facts.model.i_quant or not (reason := next(filter(None, reasons), None)):
        return None
    return Advice(
        "I-quants are slow to unpack on a CPU.",
        f"the model is {facts.model.i_quant}, and {reason}",
        "Point -m at a K-quant of about the same size, such as Q2_K or Q3_K_M, or fit it all on a GPU with -ngl.",
    )


def row_split_on_mixed_cards(facts: Facts) -> Advice | None:
    gpus = facts.gpus
    if devices := facts.flags.value(f.DEVICE):
        named = re.findall(r"\d+", devices)
        gpus = [gpu for place, gpu in enumerate(gpus) if str(place) in named]
    kinds = sorted({f"{gpu.name} ({format_size(gpu.total)})" for gpu in gpus})
    if facts.flags.value(f.SPLIT_MODE) != "row" or len(kinds) < 2:
        return None
    message = "Split by rows, every layer waits for the slowest GPU."
    return Advice(message, f"-sm row on {', '.join(kinds)}", "Set -sm layer.")


def rejected_flags(facts: Facts) -> Advice | None:
    if not (build := facts.build):
        return None
    rejected = build.rejected(facts.flags.args)
    fixes = {name: replacement(name, build) for name in rejected if name not in NONEXISTENT_FLAGS}
    if {"--no-mmap", "--mlock"} <= fixes.keys() and "--load-mode" in build.flags:
        del fixes["--no-mmap"], fixes["--mlock"]
        fixes["--no-mmap, --mlock"] = "In place of --no-mmap and --mlock, use --load-mode mlock."
    value = facts.flags.value(f.FLASH_ATTENTION)
    if "-fa" in build.flags_with_values and value is not None and value != "-1" and value[:1] in ("", "-"):
        fixes["-fa without a value"] = "Write -fa on."
    if not fixes:
        return None
    message = "This build of llama-server will not start with these flags."
    return Advice(message, ", ".join(fixes), " ".join(fixes.values()))


def mythical_flags(facts: Facts) -> Advice | None:
    rejected = facts.build.rejected(facts.flags.args) if facts.build else facts.flags.args
    real = {name: NONEXISTENT_FLAGS[name] for name in rejected if name in NONEXISTENT_FLAGS}
    real |= {name: instead for name, instead in NONEXISTENT_VARIABLES.items() if name in facts.flags.env}
    for flag in (f.CACHE_TYPE_K, f.CACHE_TYPE_V):
        if (kind := facts.flags.value(flag)) in NONEXISTENT_CACHE_TYPES:
            real[f"{flag.name} {kind}"] = f"{flag.name} q8_0"
    if not real:
        return None
    return Advice(
        "These settings appear in guides, but llama.cpp does not have them.",
        ", ".join(real),
        " ".join(f"In place of {name}, use {instead}." for name, instead in real.items()),
    )


def _compute_bytes_per_token(facts: Facts) -> int:
    """Before llama.cpp 1.0 the logits dominate the buffer. Since then, one layer's activations and the mask do."""
    model = facts.model
    if not (facts.build and facts.build.is_1_0_or_later):
        return model.vocabulary * BYTES_PER_FLOAT
    return (3 * model.feed_forward + 4 * model.width) * BYTES_PER_FLOAT + 2 * (facts.traits.context or 0)


def _layers_on_cpu(facts: Facts) -> int:
    on_gpu = facts.flags.number(f.GPU_LAYERS)
    return 0 if on_gpu is None or on_gpu < 0 else max(facts.model.layers - on_gpu, 0)


def _moves_tensors(facts: Facts) -> bool:
    flags = facts.flags
    moves_experts = facts.model.has_experts and (flags.has(f.CPU_MOE) or bool(flags.number(f.N_CPU_MOE)))
    return moves_experts or any("=CPU" in rule for rule in flags.values(f.OVERRIDE_TENSOR))
