"""The demo's config: one unit that fits in memory and one that does not."""

import json
import shlex
import subprocess
from pathlib import Path

CONTEXT = 8192
GREEDY_UBATCH = 8192
MEMORY_LIMIT = 1_500_000_000

TEMPLATE = """\
[server]
listen = "127.0.0.1:{port}"
state_dir = {state_dir}

[defaults]
group = "demo"  # CPU units would run side by side; in one group they swap, as on a full GPU
# Thread stacks count against the memory limit, so their number must not follow the machine's cores.
env = {{ CUDA_VISIBLE_DEVICES = "", OMP_NUM_THREADS = "1", OPENBLAS_NUM_THREADS = "1", MKL_NUM_THREADS = "1" }}

[units.modest]
command = {modest}

[units.greedy]
command = {greedy}
"""


def config_text(server: Path, model: Path, state_dir: Path, port: int) -> str:
    on_cpu = [str(server), "-m", str(model), *shlex.split("--device none -ngl 0 -t 1 --threads-http 4 -np 1")]
    limit = ["prlimit", "--core=0", f"--data={MEMORY_LIMIT}"]
    too_large = ["-c", str(CONTEXT), "-b", str(GREEDY_UBATCH), "-ub", str(GREEDY_UBATCH), *_memory_savers_off(server)]
    return TEMPLATE.format(
        port=port,
        state_dir=_toml_string(str(state_dir)),
        modest=_toml_string(shlex.join([*on_cpu, "-c", "2048"])),
        greedy=_toml_string(shlex.join([*limit, *on_cpu, *too_large])),
    )


def _memory_savers_off(server: Path) -> list[str]:
    """Builds that lack these flags reject them, and save no memory to begin with."""
    usage = subprocess.run([server, "--help"], capture_output=True, text=True, check=True).stdout
    flags = {"--flash-attn [on": ["-fa", "off"], "--fit [on": ["--fit", "off"]}
    return [word for listed, words in flags.items() if listed in usage for word in words]


def _toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
