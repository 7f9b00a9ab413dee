"""`plan` and the estimates behind it, held against what the real server takes on the simulated GPU."""

import json
import shlex

import pytest

from tests.runtime.test_sharing import BIG, SMALL, loaded, use
from tests.support import tools
from tests.support.daemon import llama, needs_llama_1_0, standin, wait_for

MIB = 1 << 20
HEADROOM = {"headroom": "32MiB"}


def dense():
    return tools.model_file("large", "dense.gguf", words=32000, layers=8, width=512, feed=1536, kv_heads=4)


def experts():
    return tools.model_file("large", "moe.gguf", words=8000, layers=8, width=256, feed=256, kv_heads=2, experts=32)


def plan_of(daemon, *args):
    result = daemon.ctl("plan", "--json", *args)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def units_in(plan):
    return {unit["name"]: unit for unit in plan["units"]}


def held_after(daemon, name, tokens):
    assert daemon.post("/completion", {"model": name, "prompt": [300] * tokens, "n_predict": 1}).status == 200
    return daemon.unit(name)["memory_bytes"]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (dense, "-ngl 99 -c 16384"),
        (dense, "-ngl 6 -c 32768 -np 2 -fa on -ctk q8_0 -ctv q8_0 -ub 128"),
        (experts, "-ngl 99 -c 32768 -np 1 -ncmoe 4 -ot blk.7.ffn_.*_exps=CPU"),
        (tools.hybrid_model, "-ngl 99 -c 32768"),
        (tools.sliding_window_model, "-ngl 99 -c 32768 -np 2"),
    ],
)
def test_an_estimate_is_within_a_tenth_of_what_the_unit_then_holds(serve, simgpu, model, flags):
    daemon = serve({"m": llama(flags, model())}, simgpu(800), env={"SIMGPU_CONTEXT_MIB": "32"})
    (estimate,) = plan_of(daemon)["units"]
    assert (estimate["source"], estimate["fits"], daemon.events("state")) == ("estimated", True, [])
    held = held_after(daemon, "m", 560)
    assert estimate["memory_bytes"] == pytest.approx(held, rel=0.1)
    for part, kind in (("weights_bytes", "model"), ("kv_bytes", "kv")):
        logged = sum(each["size_bytes"] for each in daemon.events("buffer", device="CUDA0") if each["kind"] == kind)
        assert estimate[part] == pytest.approx(logged, rel=0.03)
    (measured,) = plan_of(daemon)["units"]
    assert (measured["source"], measured["memory_bytes"]) == ("measured", pytest.approx(held, rel=0.02))


def test_a_large_micro_batch_errs_high_and_a_draft_model_counts(serve, simgpu):
    draft = f"-md {shlex.quote(str(tools.tiny_model()))} -ngld 99"
    flags = {"wide": "-ub 2048", "plain": "", "drafting": draft}
    units = {name: llama(f"-ngl 99 -np 1 {own}", tools.tiny_model()) for name, own in flags.items()}
    daemon = serve(units, simgpu(1000))
    estimates = {name: unit["memory_bytes"] for name, unit in units_in(plan_of(daemon)).items()}
    assert estimates["wide"] >= held_after(daemon, "wide", 2100)
    assert estimates["drafting"] > estimates["plain"] + 32 * MIB


def test_the_flags_that_it_names_make_the_unit_fit_with_no_crash(serve, simgpu):
    card = simgpu(300)
    commands = {
        "context": llama("-ngl 99 -np 2 -c 65536", tools.tiny_model()),
        "batch": llama("-ngl 99 -np 1 -c 4096 -b 4096 -ub 4096", tools.tiny_model()),
        "weights": llama("-ngl 99 -np 1 -c 4096 -ub 128 -ts 1", dense()) + " -ctk f32 -ctv f32 -c 16384 --swa-full",
    }
    daemon = serve(commands | {"weights": {"command": commands["weights"], "min_context": 16384}}, card)
    plans, text = units_in(plan_of(daemon)), daemon.ctl("plan").stdout
    assert [plan["fits"] for plan in plans.values()] == [False] * 3
    assert all(plan["missing_bytes"] == plan["memory_bytes"] - 300 * MIB for plan in plans.values())
    assert plans["context"]["flags"] == f"-c {2 * plans['context']['largest_context']}"
    assert f"too large; it would fit with {plans['batch']['flags']}\n" in text
    assert [plan["flags_offload"] for plan in plans.values()] == [False, False, True]
    assert "moves layers to the slower CPU" in " ".join(text.split())
    added, _, removed = plans["weights"]["flags"].partition(" and no ")
    assert removed == "-ts"
    daemon.stop()

    mended = {name: f"{commands[name]} {plans[name]['flags']}" for name in ("context", "batch")}
    daemon = serve(mended | {"weights": f"{commands['weights'].replace('-ts 1', '')} {added}"}, card)
    for name in commands:
        held_after(daemon, name, 560)
    assert not daemon.events("crash")


@pytest.mark.parametrize(
    ("flags", "card", "fits", "warns", "crashes"),
    [
        ("-ngl 99 --fit-target 32", 120, True, False, 0),
        ("-ngl 99 --fit on", 120, True, False, 0),
        ("-ngl 99 --fit on", 35, False, True, 1),
        ("-ngl 99 -c 0 --fit-target 32", 120, False, True, 1),
        ("-c 32768 --fit-target 32", 220, False, False, 0),
    ],
    ids=["it cuts the context", "to its least", "which is not enough", "-c 0 is not cut", "it moves layers"],
)
def test_it_knows_what_the_servers_own_fit_will_do(serve, simgpu, flags, card, fits, warns, crashes):
    command = llama(f"-np 1 -ub 128 {flags}", tools.tiny_model())
    daemon = serve({"m": command}, simgpu(card), env={"SIMGPU_CONTEXT_MIB": str(card // 25)})
    (before,) = plan_of(daemon)["units"]
    assert (before["fits"], bool(daemon.get("/control/advice").json["findings"])) == (fits, warns)
    started = daemon.act("m", "start").json
    assert min(len(daemon.events("crash")), 1) == crashes
    assert not fits or started["profile"]["context"] == pytest.approx(before["context"], rel=0.1)
    assert plan_of(daemon)["units"][0]["fits"] == fits


def test_pinned_units_keep_their_room_and_a_game_that_is_waited_for_does_not(serve, simgpu):
    card, pinned = simgpu(230), {"command": SMALL, "pinned": True}
    units = {"a": SMALL, "b": SMALL, "c": SMALL, "p": pinned, "elsewhere": {"command": SMALL, "gpus": [3]}}
    daemon = serve(units, card, gpu={"headroom": "16MiB", "yield_to": ["python*"]})
    with card.hold(200):
        for args in ((), ("--config", daemon.config)):
            assert plan_of(daemon, *args)["together"] == [["p", "a", "b"], ["p", "a", "c"], ["p", "b", "c"]]


def test_a_file_that_is_no_model_evicts_nothing(serve, simgpu, tmp_path):
    (page := tmp_path / "model.gguf").write_text("<html>Sign in</html>")
    daemon = serve({"big": BIG, "page": llama(model=page)}, simgpu(280))
    use(daemon, "big")
    assert "model.gguf is not a GGUF file" in daemon.chat("page").error["message"]
    assert loaded(daemon) == {"big"}


@needs_llama_1_0
def test_a_dry_run_takes_only_sizes_from_the_servers_config_file(serve, simgpu, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    log = tmp_path / "server.log"
    (tmp_path / "llama.cpp/config.ini").write_text(f"[*]\nlog-file = {log}\ndevice = CUDA0\nctk = f32\n")
    daemon = serve({"m": SMALL}, simgpu(280), {"XDG_CONFIG_HOME": str(tmp_path)})
    log.write_text("of a running unit")
    (plan,) = plan_of(daemon)["units"]
    assert (plan["kv_bytes"], log.read_text()) == (48 * MIB, "of a running unit")


def test_without_a_daemon_it_writes_nothing_and_check_and_doctor_warn(new_daemon, simgpu):
    units = {"a": SMALL, "b": SMALL, "big": BIG, "huge": llama("-ngl 99 -c 32768", tools.tiny_model())}
    daemon = new_daemon(simgpu(280).env).configure(units | {"cpu": llama("-ngl 0")}, gpu=HEADROOM)
    assert plan_of(daemon, "--config", daemon.config)["together"] == [["a", "b", "cpu"], ["big", "cpu"]]
    notes = daemon.ctl("check", daemon.config).stdout.splitlines()
    assert [note.partition(" needs ")[0] for note in notes[:-1]] == ["note: huge: it"]
    findings = json.loads(daemon.ctl("doctor", "--config", daemon.config, "--json").stdout)["findings"]
    assert [(each["rule"], each["unit"], each["fix"][:15]) for each in findings] == [
        ("does_not_fit", "huge", "Run it with -c ")
    ]
    assert not daemon.state_dir.exists()
    assert "--config PATH" in daemon.ctl("plan").stderr


def test_it_takes_nothing_from_a_full_card_and_leaves_a_running_unit_and_its_files_alone(serve, simgpu, tmp_path):
    card, log = simgpu(280), tmp_path / "server.log"
    daemon = serve({"a": {"command": f"{SMALL} --log-file {log}", "pinned": True}, "big": BIG}, card)
    use(daemon, "a")
    pid, logged = daemon.unit("a")["pid"], log.read_bytes()
    wait_for(lambda: units_in(plan_of(daemon, "--config", daemon.config))["a"]["source"] == "measured")
    with card.hold(card.free_mib()):
        daemon.configure({"a": f"{SMALL} --log-file {log} -np 1", "big": f"{BIG} -np 1"}, gpu=HEADROOM)
        plans = units_in(plan_of(daemon, "--config", daemon.config))
        assert [(each["source"], each["fits"]) for each in plans.values()] == [("estimated", False)] * 2
    assert units_in(plan_of(daemon, "--config", daemon.config))["big"]["fits"]  # what `a` holds can be had
    assert daemon.unit("a")["pid"] == pid
    assert log.read_bytes().startswith(logged)


def test_what_cannot_be_estimated_says_why(serve, simgpu, tmp_path):
    (broken := tmp_path / "broken.gguf").write_bytes(tools.fast_model().read_bytes()[:20000])
    units = {
        "missing": llama(model=tmp_path / "missing.gguf"),
        "broken": llama(model=broken),
        "other": {"kind": "generic", "command": standin("generic")},
        "declared": {"kind": "generic", "command": standin("generic"), "memory": "1GiB"},
    }
    plans = units_in(plan_of(serve(units, simgpu(280))))
    assert [(plan["source"], plan["fits"]) for plan in plans.values()] == [("unknown", None)] * 3 + [
        ("declared", False)
    ]
    assert "missing.gguf does not exist" in plans["missing"]["note"]
    assert "dry run" in plans["broken"]["note"]


def test_with_no_gpu_it_still_gives_sizes(serve):
    daemon = serve({"a": SMALL})
    (plan,) = plan_of(daemon)["units"]
    assert (plan["kv_bytes"], plan["fits"]) == (32 * MIB, None)
    assert "[gpu] sizes" in daemon.ctl("plan").stdout


def test_a_new_unit_evicts_only_what_it_must(serve, simgpu):
    middling = llama("-c 12288 -ub 128 -ngl 99", tools.tiny_model())
    daemon = serve({"a": SMALL, "b": SMALL, "c": middling}, simgpu(280))
    use(daemon, "a", "b")
    assert loaded(daemon) == {"a", "b"}
    wait_for(lambda: daemon.unit("c")["footprint_source"] == "estimated")
    assert f"~{daemon.unit('c')['footprint_bytes'] / MIB:.0f} MiB" in daemon.ctl("status").stdout
    use(daemon, "c")
    assert (loaded(daemon), daemon.events("crash")) == ({"b", "c"}, [])


def test_a_footprint_from_a_short_request_allows_for_a_full_batch(serve, simgpu):
    wide = llama("-c 4096 -ub 512 -ngl 99", tools.tiny_model())
    daemon = serve({"a": wide, "b": wide}, simgpu(220), gpu={"headroom": "8MiB"})
    use(daemon, "a", "b", "a")
    assert loaded(daemon) == {"a"}  # the two bare loads would fit, and then crash each other
    expected = daemon.unit("a")["footprint_bytes"]
    assert expected == pytest.approx(held_after(daemon, "a", 600), rel=0.03)
    assert not daemon.events("crash")
