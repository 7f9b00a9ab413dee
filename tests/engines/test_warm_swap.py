"""Conversations over a swap, on the real server. The proof of reuse is the server's own `cache_n`."""

import json
import os
import shutil
import signal
import zlib
from types import SimpleNamespace

import anyio
import psutil
import pytest

from supervisor.core.profile import Observed
from supervisor.engines.llama.cache_keeper import LlamaCacheKeeper
from supervisor.host.cache_dir import CacheDir
from supervisor.host.readahead import read_ahead
from tests.support import tools
from tests.support.daemon import llama, wait_for

SYSTEM = {"role": "system", "content": "word " * 300}


class Conversation:
    """They all open alike, as an agent's do, which makes the server put them in the same slot."""

    def __init__(self, daemon, topic="word", length=1700, unit="m"):
        self.daemon, self.unit = daemon, unit
        self.messages = [SYSTEM, {"role": "user", "content": f"{topic} " * length}]

    def ask(self):
        reply = self.daemon.chat(self.unit, messages=self.messages, max_tokens=8)
        assert reply.status == 200, reply.body
        return reply.json

    def turn(self):
        """Returns the share of the prompt that came from the cache."""
        answer = self.ask()
        self.messages += [answer["choices"][0]["message"], {"role": "user", "content": "word"}]
        return answer["timings"]["cache_n"] / answer["usage"]["prompt_tokens"]


def put_away(daemon, folder=None):
    """Sleeps the unit, and returns its files once they are committed."""
    daemon.act("m", "sleep")

    def committed():
        manifests = list((folder or daemon.state_dir).rglob("manifest.json"))
        named = manifests and {saved["file"] for saved in json.loads(manifests[0].read_text())["saved"]}
        files = list((folder or daemon.state_dir).rglob("*.kv"))
        return named == {file.name for file in files} and files

    return wait_for(committed)


def test_a_conversation_swapped_out_and_back_reuses_its_tokens(serve):
    daemon = serve({"m": llama(), "other": llama()})
    talk = Conversation(daemon)
    assert talk.turn() == 0
    daemon.chat("other")
    assert talk.turn() > 0.95
    assert [event["action"] for event in daemon.events("cache", unit="m")] == ["saved", "restored"]
    assert daemon.events("cache", unit="m")[0]["tokens"] > 2000


@pytest.mark.parametrize("slots", ["", "-np 1", "-np 2"])
def test_several_conversations_survive_even_when_they_do_not_all_come_back_at_once(serve, slots):
    daemon = serve({"m": llama(f"-c 8192 {slots}")})
    first, second = Conversation(daemon, "word", 900), Conversation(daemon, "the", 800)
    first.turn(), second.turn()
    daemon.act("m", "sleep")
    assert second.turn() > 0.95
    daemon.act("m", "sleep")
    assert first.turn() > 0.95
    assert second.turn() > 0.95


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_caches_outlast_the_daemon(serve, ending):
    daemon = serve({"m": llama()})
    talk = Conversation(daemon)
    talk.turn()
    if ending is signal.SIGKILL:
        put_away(daemon)
    daemon.process.send_signal(ending)
    daemon.process.wait()
    daemon.start()
    assert talk.turn() > 0.95


def overwrite(file):
    with file.open("r+b") as cache:
        cache.seek(100_000)
        cache.write(b"\xff" * 4096)


@pytest.mark.parametrize("damage", [overwrite, lambda file: os.truncate(file, file.stat().st_size - 1024)])
def test_a_damaged_file_gives_a_cold_and_correct_answer(serve, damage):
    daemon = serve({"m": llama()})
    talk = Conversation(daemon)
    cold = talk.ask()
    (file,) = put_away(daemon)
    damage(file)
    again = talk.ask()
    assert (again["choices"], again["timings"]["cache_n"]) == (cold["choices"], 0)
    assert daemon.events("warning", code="cache_damaged")
    assert not daemon.events("crash")


def test_other_weights_or_cache_types_make_a_cache_stale_but_another_context_does_not(serve, tmp_path):
    model = shutil.copy(tools.fast_model(), tmp_path)
    daemon = serve({"m": llama(model=model)})
    talk = Conversation(daemon)
    talk.turn()
    for flags, is_valid in (("-c 8192 -ub 256", True), ("-c 8192 -ctk f32", False)):
        daemon.configure({"m": llama(flags, model)}).post("/control/reload")
        assert (talk.turn() > 0.95) is is_valid
    put_away(daemon)
    shutil.copy2(tools.fast_model(), model)
    assert talk.turn() == 0
    assert not daemon.events("warning", code="cache_refused")


def test_files_are_private_stay_in_cache_dir_and_are_not_written_again_unchanged(serve, tmp_path):
    daemon = serve({"m": llama()}, server={"cache_dir": str(tmp_path / "shm")})
    Conversation(daemon).turn()
    (file,) = put_away(daemon, tmp_path / "shm")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    daemon.act("m", "start")
    assert put_away(daemon, tmp_path / "shm") == [file]
    assert daemon.post("/upstream/m/slots/0?action=restore", {"filename": file.name}).status == 403


def test_the_oldest_files_go_when_all_units_together_pass_cache_size(serve):
    daemon = serve({"m": llama(), "n": llama()}, server={"cache_size": "1.5MiB"})
    older, newer = Conversation(daemon, unit="n"), Conversation(daemon)
    older.turn(), newer.turn()
    daemon.stop()
    assert len(list(daemon.state_dir.rglob("*.kv"))) == 1
    daemon.start()
    assert newer.turn() > 0.95
    assert older.turn() == 0


def no_place(daemon):
    shutil.rmtree(daemon.state_dir / "caches")


def freeze(daemon):
    wait_for(lambda: daemon.events("perf"))  # a save gets as long as the prefill took, or 40 s if that is not known
    os.kill(daemon.unit("m")["pid"], signal.SIGSTOP)


@pytest.mark.parametrize("fault", [no_place, freeze])
def test_a_save_that_fails_or_hangs_means_a_cold_start_and_a_warning(serve, fault):
    daemon = serve({"m": llama()})
    talk = Conversation(daemon)
    talk.turn()
    fault(daemon)
    assert daemon.act("m", "sleep").json["state"] == "asleep"
    assert daemon.events("warning", code="cache_not_saved")
    assert talk.turn() == 0


def edit_manifest(file, change):
    path = file.with_name("manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_a_restore_that_the_server_refuses_means_a_cold_start_and_a_warning(serve):
    daemon = serve({"m": llama()})
    talk = Conversation(daemon)
    talk.turn()
    (file,) = put_away(daemon)
    file.write_bytes(b"from some later build")
    edit_manifest(file, lambda manifest: manifest["saved"][0].update(size=21, crc32=zlib.crc32(file.read_bytes())))
    assert talk.turn() == 0
    assert daemon.events("warning", code="cache_refused")


def test_a_save_that_costs_more_than_the_prefill_is_skipped(serve):
    daemon = serve({"m": llama()})
    talk = Conversation(daemon)
    talk.turn()
    edit_manifest(put_away(daemon)[0], lambda manifest: manifest.update(keeping_seconds_per_token=1.0))
    Conversation(daemon, "the").turn()
    wait_for(lambda: len(daemon.events("perf")) == 2)
    daemon.act("m", "sleep")
    assert daemon.events("cache")[-1]["action"] == "skipped"


def test_a_tiny_save_does_not_make_a_large_one_look_costly(serve):
    daemon = serve({"m": llama()})
    daemon.post("/completion", {"prompt": "hello", "n_predict": 2})
    manifest = put_away(daemon)[0].with_name("manifest.json")
    assert json.loads(manifest.read_text())["keeping_seconds_per_token"] == 0


def test_saving_stops_after_three_restores_that_were_not_reused(serve):
    """The real server with its reuse turned off behaves as it does for a hybrid model: it restores, and starts over."""
    daemon = serve({"m": llama("--no-cache-prompt")})
    talk = Conversation(daemon, length=100)
    for _ in range(3):
        assert talk.turn() == 0
        # Or a slow save would have the next one skipped.
        edit_manifest(put_away(daemon)[0], lambda manifest: manifest.update(keeping_seconds_per_token=0.0))
    for _ in range(2):
        assert talk.turn() == 0
        daemon.act("m", "sleep")
    assert len(daemon.events("warning", code="cache_useless")) == 1
    assert len(daemon.events("cache", action="saved")) == len(daemon.events("cache", action="restored")) == 3


def test_keep_cache_can_be_turned_off(serve):
    daemon = serve({"m": {"command": llama(), "keep_cache": False}})
    Conversation(daemon).turn()
    daemon.stop()
    assert not list(daemon.state_dir.rglob("*.kv"))


def test_a_version_1_manifest_opens(tmp_path):
    (tmp_path / "a.kv").write_bytes(b"cache")
    (tmp_path / "manifest.json").write_text(
        '{"version":1,"key":"k","futile_restores":2,"bytes_per_token":1.0,"keeping_seconds_per_token":0.5,'
        f'"saved":[{{"file":"a.kv","conversation":7,"tokens":5,"size":5,"crc32":{zlib.crc32(b"cache")}}}]}}'
    )
    manifest, faults = CacheDir(tmp_path).open()
    assert ([saved.conversation for saved in manifest.saved], manifest.futile_restores, faults) == ([7], 2, [])


def test_a_stop_in_the_middle_of_a_restore_keeps_the_caches(tmp_path):
    (tmp_path / "a.kv").write_bytes(b"cache")
    saved = {"file": "a.kv", "conversation": 7, "tokens": 5, "size": 5, "crc32": zlib.crc32(b"cache")}
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "key": "k", "saved": [saved]}))
    keeper = LlamaCacheKeeper(CacheDir(tmp_path), Observed(served_context=4096), lambda _: "k", True, 10)

    async def stop_it():
        async def ask(path, *_):
            if "restore" in path:
                restoring.cancel()
                await anyio.sleep_forever()
            return 200, {}

        await keeper.open()
        with anyio.CancelScope() as restoring:
            await keeper.restore(server := SimpleNamespace(ask=ask))
        assert restoring.cancelled_caught
        await keeper.save(server)
        await keeper.close()

    anyio.run(stop_it)
    assert [each.conversation for each in CacheDir(tmp_path).open()[0].saved] == [7]


def bytes_read_by(pid):
    return psutil.Process(pid).io_counters().read_chars


def test_the_next_units_weights_are_read_while_one_drains(serve, background):
    daemon = serve({"m": llama(), "next": llama(model=tools.smol_model())}, server={"max_wait": "0s"})
    with daemon.busy("m"):
        before = bytes_read_by(daemon.process.pid)
        background(daemon.act, "next", "start")
        wait_for(lambda: bytes_read_by(daemon.process.pid) - before >= tools.smol_model().stat().st_size)
        assert daemon.unit("next")["state"] == "asleep"


def test_weights_larger_than_the_ram_are_not_read_ahead(tmp_path):
    (huge := tmp_path / "huge.gguf").touch()
    os.truncate(huge, 1 << 42)
    read_ahead([huge], lambda: pytest.fail("it began to read"))
