"""Records a release for these tests, from a checkout of it.

    python -m tests.released.record interface CHECKOUT    # interface/ is from commit ebad12a
    python -m tests.released.record state_dir CHECKOUT    # state_dir/ is from commit 40d5ccb, on llama.cpp b9222

Record the interface again at a release, once the tests pass. Never record either to make a test pass.
"""

import json
import re
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.released import snapshot, stored, survey
from tests.support.daemon import Daemon, wait_for
from tests.support.simgpu import SimGpu


def record_interface(folder, env):
    with survey.daemon_with_a_past(folder, env) as daemon:
        for area, ask in survey.AREAS.items():
            snapshot.write(area, ask(daemon))


def record_state_dir(folder, env):
    with closing(Daemon(folder / "daemon", SimGpu(folder / "gpu", stored.GPU_MIB).env | env)) as daemon:
        stored.link_files(daemon.folder)
        daemon.configure(stored.UNITS, gpu={"headroom": "32MiB"}).start()
        use(daemon)
        assert daemon.stop() == 0
    check_the_frozen_formulas(daemon)
    (daemon.state_dir / "lock").unlink()
    for file in filter(Path.is_file, daemon.state_dir.rglob("*")):
        assert not re.search(rb"/(tmp|home|root|usr|opt|var)/", file.read_bytes()), f"{file} holds a path"
    shutil.rmtree(stored.STATE_DIR, ignore_errors=True)
    shutil.copytree(daemon.state_dir, stored.STATE_DIR)


def use(daemon):
    for _ in range(3):
        nearly_the_whole_context = {"model": "stopped", "prompt": [5] * 240, "n_predict": 4}
        assert daemon.post("/completion", nearly_the_whole_context).status == 200
    wait_for(lambda: daemon.unit("stopped")["footprint_bytes"])
    assert daemon.act("stopped", "stop").status == 200
    assert daemon.chat("reduced", "word " * 600).status == 200
    assert daemon.events("crash", cause="oom_runtime")
    assert daemon.chat("cached", stored.PROMPT).status == 200
    wait_for(lambda: has_sampled_a_unit(daemon))


def has_sampled_a_unit(daemon):
    return any(point["holders"] for gpu in daemon.get("/control/timeline").json["gpus"] for point in gpu["points"])


def check_the_frozen_formulas(daemon):
    records = json.loads((daemon.state_dir / "state.json").read_text())["units"]
    with stored.history_of(daemon) as history:
        columns = set(history.execute("SELECT unit, flags, build FROM requests"))
    for name, unit in stored.UNITS.items():
        assert records[name]["identity"] == stored.identity(unit, daemon.folder)
        assert (name, stored.flags_column(unit), stored.build_column()) in columns
    manifest = daemon.state_dir / "caches" / stored.fingerprint("cached") / "manifest.json"
    assert json.loads(manifest.read_text())["key"] == stored.cache_key()


if __name__ == "__main__":
    what, checkout = sys.argv[1:]
    assert Path(checkout, "supervisor").is_dir()
    with tempfile.TemporaryDirectory() as scratch:
        record = {"interface": record_interface, "state_dir": record_state_dir}[what]
        record(Path(scratch), {"PYTHONPATH": str(Path(checkout).resolve())})
