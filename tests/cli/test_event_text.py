import json
import re

import msgspec
import pytest

from supervisor.cli.event_text import NOTABLE_TYPES, event_line, event_paragraph
from supervisor.core import events as e
from supervisor.core.crash import Cause
from supervisor.core.error_codes import CRASHES
from supervisor.recorder.past_events import EVENT_CLASSES
from tests.support.daemon import llama, wait_for

ALLOCATOR = "allocating 776.19 MiB on device 0: cudaMalloc failed: out of memory"
REQUEST = {"route": "/v1/messages", "start_time": 1, "end_time": 3.5}
SENTENCES = [
    (e.StateEvent("stopping", "ready", "making room for b"), "a is shutting down: making room for b."),
    (e.StateEvent("backoff", "ready", "oom_kv: lowered -c"), "a will be started again."),
    (
        e.CrashEvent(Cause.OOM_KV, "1", (ALLOCATOR,), "lowered -c from 8192 to 4096", 0.2),
        "a ran out of memory for its context; lowered -c from 8192 to 4096.",
    ),
    (e.ProfileEvent("c4096", 4096, None, True, ""), "a is reduced to the profile c4096, with -c 4096."),
    (e.WarningEvent("config", "look \x1b[2J here."), "Warning: a: look ?[2J here."),
    (e.RequestEvent(status=200, completion_tokens=7, **REQUEST), "a answered /v1/messages with 7 tokens in 2.5 s."),
    (
        e.RequestEvent(status=410, error="cancelled", **REQUEST),
        "A request to a failed after 2.5 s (410): an operator cancelled it.",
    ),
    (e.JobEvent(seconds=12), "a ended a job after 12 s."),
    (e.CacheEvent("saved", 1, 1500, 1, 0.25), "a saved a conversation of 1,500 tokens in 0.25 s."),
    (e.LeaseEvent("1f", "granted", 0, None, "blender"), "Lease 1f (blender) for all of GPU 0 was granted."),
    (e.ReloadEvent(["b"], [], [], ["listen"]), "The config was reloaded: added b; restart the daemon to apply listen."),
    (e.BufferEvent("kv", "CUDA0", 1 << 21), "a took 2.0 MiB on CUDA0 for its KV cache."),
    (e.ProgressEvent(phase="prefill", tokens=512), "a has read 512 tokens so far."),
    (
        e.PerfEvent(
            prompt_tokens=9, prompt_ms=1, prompt_tps=None, completion_tokens=4, completion_ms=2, completion_tps=2
        ),
        "a read 9 tokens and generated 4 tokens at 2.0 t/s.",
    ),
]


def as_json(event):
    return msgspec.to_builtins(event) | {"unit": "a"}


@pytest.mark.parametrize(("event", "sentence"), SENTENCES)
def test_an_event_is_a_sentence(event, sentence):
    assert event_line(as_json(event)) == sentence


def test_no_type_or_cause_is_forgotten():
    assert {event.type for event, _ in SENTENCES} == EVENT_CLASSES.keys()
    assert EVENT_CLASSES.keys() - NOTABLE_TYPES.split(",") == {"buffer", "progress", "perf"}
    assert CRASHES.keys() == set(Cause)


def test_a_long_sentence_is_cut_in_a_line_and_whole_in_a_paragraph():
    event = as_json(e.WarningEvent("config", "word " * 60 + "end", time=1e9))
    assert len(event_line(event)) == 120
    assert max(map(len, event_paragraph(event).splitlines())) <= 120
    assert event_paragraph(event).split()[-61:] == ["word"] * 60 + ["end."]


def test_measurements_and_allocator_lines_are_a_step_away(serve, simgpu):
    daemon = serve({"a": llama("-ngl 99 -c 16384 -b 8192 -ub 8192 -fa off")}, simgpu(700))
    assert daemon.chat("a").status == 200
    wait_for(lambda: daemon.events("perf") and daemon.events("request"))
    daemon.act("a", "sleep")
    shown, everything = daemon.ctl("events"), daemon.ctl("events", "--all").stdout
    assert "a ran out of memory for its compute buffer; " in shown.stdout
    assert "--type crash" in shown.stderr
    evidence = " ".join(daemon.events("crash")[0]["evidence"][0].split()[:4])
    for noise in (evidence, "for its KV cache", " t/s"):
        assert (noise in shown.stdout, noise in everything) == (False, True)
    assert max(map(len, everything.splitlines())) <= 120
    assert evidence in daemon.ctl("events", "--type", "crash").stdout
    assert json.loads(daemon.ctl("events", "--json").stdout) == daemon.get("/control/events").json
    notable = len(daemon.events(NOTABLE_TYPES))
    assert len(re.findall(r"(?m)^\d{4}-", daemon.ctl("events", "-n", notable - 1).stdout)) == notable - 1
