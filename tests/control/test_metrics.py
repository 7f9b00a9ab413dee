import os
import re
import shlex
import signal
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support import tools
from tests.support.daemon import ROOT, free_port, llama, needs_program, wait_for

ODD = 'a"b\\n{x="1"},é#'
MIB = 1 << 20


def samples(daemon):
    reply = daemon.get("/metrics")
    assert reply.status == 200
    return [sample for family in text_string_to_metric_families(reply.body.decode()) for sample in family.samples]


def value(daemon, name, **labels):
    named = (sample for sample in samples(daemon) if sample.name == f"llama_supervisor_{name}")
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def test_the_figures_are_the_servers_and_are_documented(serve, simgpu):
    command = llama("-ub 128 -ngl 99", tools.tiny_model())
    daemon = serve({ODD: {"command": command, "aliases": ["alias"]}, "idle": command}, simgpu(280))
    usages = [daemon.chat(name).json["usage"] for name in (ODD, "alias")]
    assert daemon.chat(ODD, messages="none").status == 400
    assert daemon.chat("made-up").status == 404
    wait_for(lambda: value(daemon, "requests_total") == 3)
    assert [value(daemon, "requests_total", unit=ODD, status=status) for status in ("200", "400")] == [2, 1]
    for kind in ("prompt", "completion"):
        assert value(daemon, "tokens_total", kind=kind) == sum(usage[f"{kind}_tokens"] for usage in usages)
    assert value(daemon, "time_to_first_token_seconds_count") == 2
    assert value(daemon, "request_loading_seconds_count") == value(daemon, "starts_total") == 1
    assert value(daemon, "time_to_first_token_seconds_sum") > value(daemon, "request_loading_seconds_sum") > 0
    assert value(daemon, "unit_state", unit=ODD, state="ready") == value(daemon, "unit_state", unit=ODD) == 1
    assert value(daemon, "gpu_memory_total_bytes", gpu="0") == 280 * MIB
    wait_for(lambda: value(daemon, "gpu_memory_held_bytes", unit=ODD) == daemon.unit(ODD)["memory_bytes"] > 0)
    with daemon.busy(ODD):
        assert value(daemon, "requests_running", unit=ODD) == 1
    assert daemon.post("/control/leases", {"memory": "16MiB"}).status < 300
    assert value(daemon, "leases", state="granted") == 1
    os.kill(daemon.unit(ODD)["pid"], signal.SIGKILL)
    wait_for(lambda: value(daemon, "crashes_total", unit=ODD, cause="killed") == 1)

    text = daemon.get("/metrics").body.decode()
    assert {sample.labels.get("unit", "") for sample in samples(daemon)} == {ODD, "idle", ""}
    assert not daemon.events("state", unit="idle", state="starting")
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/watching.md").read_text())
    assert set(re.findall(r"# TYPE llama_supervisor_(\w+)", text)) <= set(documented)


@needs_program("promtool")
def test_promtool_accepts_it(serve, simgpu):
    daemon = serve({ODD: llama("-ub 128 -ngl 99", tools.tiny_model())}, simgpu(280))
    assert daemon.chat(ODD).status == 200
    os.kill(daemon.unit(ODD)["pid"], signal.SIGKILL)
    wait_for(lambda: value(daemon, "crashes_total") and value(daemon, "requests_total"))
    page = daemon.get("/metrics").body
    check = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, check=False)
    assert (check.returncode, check.stdout + check.stderr) == (0, b"")


def test_a_removed_units_series_go(serve):
    daemon = serve({"kept": llama(), "gone": llama()})
    assert [daemon.chat(name).status for name in ("kept", "gone")] == [200, 200]
    wait_for(lambda: value(daemon, "requests_total") == 2)
    assert daemon.configure({"kept": llama()}).post("/control/reload").status == 200
    wait_for(lambda: b"gone" not in daemon.get("/metrics").body)
    assert value(daemon, "requests_total", unit="kept") == 1


def test_any_key_may_read_it(serve):
    daemon = serve({"a": llama()}, server={"api_keys": ["user"], "admin_keys": ["admin"]})
    statuses = [daemon.get("/metrics", {"Authorization": f"Bearer {key}"}).status for key in ("user", "admin", "no")]
    assert statuses == [200, 200, 401]


def test_it_is_ours_in_the_no_config_form(new_daemon):
    daemon = new_daemon().start("--", *shlex.split(llama(f"--metrics --port {free_port()}")))
    assert daemon.chat("any").status == 200
    wait_for(lambda: value(daemon, "requests_total", status="200") == 1)
    assert b"llamacpp:" in daemon.get(f"/upstream/{daemon.status()['units'][0]['name']}/metrics").body


def test_a_warning_is_counted_by_its_code(serve, simgpu):
    daemon = serve(
        {"a": llama("-ub 128 -ngl 99", tools.tiny_model())}, simgpu(280), {"SIMGPU_HIDE_PROCESS_MEMORY": "1"}
    )
    assert daemon.chat("a").status == 200
    wait_for(lambda: value(daemon, "warnings_total", code="gpu_no_process_figures") == 1)
