import signal
import subprocess
import sys

import anyio
import psutil
import pytest

from supervisor.host.process import Command, run_command, spawn
from tests.support.daemon import wait_for

DIES_AS_ITS_CHILD_STARTS = """
import anyio, signal, sys
from supervisor.host import process

process.Child = lambda *_: signal.raise_signal(signal.SIGKILL)
command = process.Command(["/bin/sh", "-c", "sleep 600 & wait"], {}, sys.argv[1], ["/bin/sh", "-c", "echo >>stops"])
anyio.run(process.output_of, command)
"""


def running_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]


@pytest.mark.parametrize("script", ["exit", "sleep 600 & wait"])
def test_a_spawn_cancelled_at_any_step_leaves_nothing_and_reaps_once(script, tmp_path, caplog):
    async def hold(command):
        async with spawn(command):
            await anyio.sleep_forever()

    async def cancel_after(steps):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(hold, Command(["/bin/sh", "-c", script], {}, cwd=str(tmp_path)))
            for _ in range(steps):
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()

    for steps in [*range(30)] * 5:
        anyio.run(cancel_after, steps)
    try:
        wait_for(lambda: not running_in(tmp_path))
    finally:
        for orphan in running_in(tmp_path):
            orphan.kill()
    assert caplog.messages == []


def test_a_daemon_killed_before_the_lifeline_knows_the_child_leaves_nothing(tmp_path):
    daemon = subprocess.run([sys.executable, "-c", DIES_AS_ITS_CHILD_STARTS, tmp_path], check=False)
    assert daemon.returncode == -signal.SIGKILL
    try:
        wait_for(lambda: not running_in(tmp_path))
    finally:
        for orphan in running_in(tmp_path):
            orphan.kill()
    assert (tmp_path / "stops").read_text().count("\n") == 2  # before the start, and after the daemon's death


def test_a_command_may_leave_its_work_to_a_child_until_the_time_limit(tmp_path):
    def run(script):
        return anyio.run(run_command, Command(["/bin/sh", "-c", script], {}, cwd=str(tmp_path)), b"", 2)

    assert run("(sleep 0.3; echo >sent; sleep 600) >/dev/null 2>&1 &") is None
    assert (tmp_path / "sent").exists()
    assert run("echo no luck; exit 7") == "exit 7: no luck"
    assert run("sleep 600") == "it had not ended after 2 s"
    wait_for(lambda: not running_in(tmp_path))
