"""What outlasts the daemon, and starts that cannot succeed."""

import json
import subprocess

import pytest

from supervisor.engines.llama.size_lines import SCRATCH_PER_TOKEN
from tests.support import tools
from tests.support.daemon import BIN, llama, wait_for

VERSION_1 = """{"version": 1, "units": {"m": {"identity": "IDENTITY", "stopped": true, "learned": {
    "profile": {"context": 1024, "ubatch": 128, "offload": true, "fit_target": 67108864, "mmproj_on_cpu": true,
                "cache_ram": 0, "fallback": "small"},
    "pressure": {"free": 1000, "margin": 100},
    "footprints": {"small-offload-c1024-ub128-fit64-mmproj-cpu-cram0": {"0": 52428800}},
    "served_context": {"full": 2048},
    "trained_context": 8192}}}}"""


def saved(daemon):
    return json.loads((daemon.state_dir / "state.json").read_text())["units"]


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()


def test_profiles_footprints_and_stops_survive_a_sigkill(serve, simgpu):
    daemon = serve({"m": llama("-c 32768 -ngl 99", tools.tiny_model()), "off": llama()}, simgpu(250))
    daemon.act("off", "stop")
    assert daemon.chat("m", "word " * 600).status == 200  # a full batch, so that nothing is added to what it holds
    before = wait_for(lambda: (unit := daemon.unit("m"))["footprint_bytes"] == unit["memory_bytes"] and unit)
    assert before["profile"]["reduced"]

    def saved_footprint():
        """A later reading of the GPU may still raise it."""
        return saved(daemon)["m"]["learned"]["footprints"].get(before["profile"]["name"], {"0": 0})["0"]

    wait_for(
        lambda: saved_footprint() >= before["footprint_bytes"] > 0 and saved(daemon)["m"]["learned"]["largest_batch"]
    )
    kill(daemon)
    footprint = saved_footprint()

    after = daemon.start().unit("m")
    assert (after["profile"], after["footprint_bytes"]) == (before["profile"], footprint)
    assert daemon.chat("m").status == 200
    assert not daemon.events("crash")
    assert daemon.chat("off").error["code"] == "stopped"

    daemon.act("off", "start")
    kill(daemon)
    assert daemon.start().unit("off")["state"] == "asleep"


@pytest.mark.parametrize("content", [b"", VERSION_1[:80].encode(), b"\xff\0", b'{"version": 2, "units": {}}'])
def test_unreadable_state_is_set_aside_with_a_warning(new_daemon, content):
    daemon = new_daemon().configure({"m": llama()})
    daemon.state_dir.mkdir()
    (daemon.state_dir / "state.json").write_bytes(content)
    (warning,) = daemon.start().events("warning", code="state_unreadable")
    (aside,) = daemon.state_dir.glob("state.json.unreadable-*")
    assert aside.name in warning["message"]
    assert aside.read_bytes() == content
    daemon.act("m", "stop")
    assert saved(daemon)["m"]["stopped"]


def test_a_version_1_state_opens_whole(serve, simgpu):
    daemon = serve({"m": llama(), "other": llama()}, simgpu(250))
    daemon.stop()
    text = VERSION_1.replace("IDENTITY", saved(daemon)["m"]["identity"])
    (daemon.state_dir / "state.json").write_text(text)
    unit = daemon.start().unit("m")
    assert (unit["state"], unit["footprint_bytes"]) == ("stopped", 52428800 + 128 * SCRATCH_PER_TOKEN)
    assert (unit["profile"]["context"], unit["profile"]["full_context"]) == (1024, 2048)
    daemon.act("other", "stop")
    assert saved(daemon)["other"]["stopped"]
    record = json.loads(text)["units"]["m"]
    assert saved(daemon)["m"] == record | {"learned": record["learned"] | {"largest_batch": {}}}


def test_a_second_daemon_on_the_same_state_dir_refuses_to_start(serve):
    daemon = serve({"m": llama()})
    argv = [BIN / "llama-supervisor", "--config", daemon.config]
    second = subprocess.run(argv, env=daemon.env, capture_output=True, text=True, timeout=60, check=False)
    assert second.returncode == 1
    assert f"(pid {daemon.process.pid}) is using {daemon.state_dir}" in second.stderr
    assert daemon.ctl("start", "m").returncode == 0


@pytest.mark.parametrize("together", [True, False], ids=["concurrent", "in sequence"])
@pytest.mark.parametrize(
    ("command", "cause"),
    [(lambda: llama("--no-such-flag"), "--no-such-flag"), (lambda: "sh -c 'echo no luck; exit 7' ${PORT}", "no luck")],
    ids=["known cause", "unknown cause"],
)
def test_a_server_that_can_never_start_refuses_20_requests_in_a_few_starts(serve, background, command, cause, together):
    daemon = serve({"m": command()})
    if together:
        replies = [future.result() for future in [background(daemon.chat, "m") for _ in range(20)]]
    else:
        replies = [daemon.chat("m") for _ in range(20)]
    assert {reply.status for reply in replies} == {503}
    assert all(cause in reply.error["message"] for reply in replies)
    assert 1 <= len(daemon.events("state", state="starting")) <= 7


def test_a_second_daemon_does_not_take_a_control_socket_that_is_in_use(serve, new_daemon):
    second = new_daemon()
    shared = {"socket": f"{second.runtime_dir}/shared.sock"}
    first = serve({"m": llama()}, server=shared)
    argv = [BIN / "llama-supervisor", "--config", second.configure({"m": llama()}, shared).config]
    refused = subprocess.run(argv, env=second.env, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, "another program answers" in refused.stderr) == (1, True)
    assert first.ctl("--url", f"unix:{shared['socket']}", "status").returncode == 0


def test_a_start_that_fails_for_its_folder_says_what_is_wrong_with_it(serve, tmp_path):
    (link := tmp_path / "link").symlink_to("unplugged")
    daemon = serve({"m": {"command": llama(), "cwd": str(link)}})
    problem = f"the working folder {link} is a link to {tmp_path}/unplugged, which does not exist"
    assert daemon.events("warning", code="config", message=problem)
    assert problem in daemon.chat("m").error["message"]
