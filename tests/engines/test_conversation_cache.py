"""Conversations that outlast their slot, on the real server. The proof of reuse is the server's own count."""

import json
import os
import shutil
import signal
import zlib

import pytest

from tests.support import tools
from tests.support.daemon import ENDLESS, chat_body, llama, needs_llama_1_0, wait_for
from tests.support.talk import CHAT, MESSAGES, NUMBERED_WORDS, RAW, RESPONSES, Talk, committed_files, words

ONE_SLOT = "-np 1 --cache-ram 0"


def put_away(daemon, folder=None):
    daemon.act("m", "sleep")
    return committed_files(folder or daemon.state_dir)


def edit_manifest(daemon, change):
    """The daemon reads it once, so it is restarted."""
    daemon.stop()
    (path,) = daemon.state_dir.rglob("manifest.json")
    change(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    daemon.start()


def actions(daemon):
    return [event["action"] for event in daemon.events("cache", unit="m")]


def test_a_conversation_is_restored_when_it_is_asked_for_and_not_before(serve):
    daemon = serve({"m": llama(), "other": llama()})
    talk = Talk(daemon)
    assert talk.turn() == 0
    daemon.chat("other")
    daemon.act("m", "start")
    assert actions(daemon) == ["saved"]
    assert talk.turn() > 0.95
    assert actions(daemon) == ["saved", "restored"]
    assert daemon.events("request")[-1]["cache_seconds"] > 0


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES, *RAW])
@pytest.mark.parametrize("flags", [ONE_SLOT, "-c 8192"], ids=["one slot", "default flags"])
def test_more_conversations_than_slots_stay_warm_in_turn_and_over_a_sleep(serve, flags, route):
    daemon = serve({"m": llama(flags)})
    talks = [Talk(daemon, topic, route=route) for topic in range(6)]
    assert max(talk.turn() for talk in talks) < 0.2
    assert min(talk.turn() for talk in talks) > 0.9
    daemon.act("m", "sleep")
    assert min(talk.turn() for talk in reversed(talks)) > 0.9
    assert not [each["code"] for each in daemon.events("warning") if "cache" in each["code"]]


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_conversations_at_once_stay_warm_and_get_their_own_answers(serve, background, route):
    daemon = serve({"m": llama("-c 16384"), "plain": {"command": llama(ONE_SLOT), "keep_cache": False}})
    talks = [Talk(daemon, topic, route=route) for topic in range(6)]
    for talk in talks:
        talk.turn()
    for _ in range(2):
        daemon.act("m", "sleep")
        shares = [each.result() for each in [background(talk.turn) for talk in talks]]
        assert min(shares) > 0.9
    warm = [each.result()[0] for each in [background(talk.ask, max_tokens=2) for talk in talks]]
    assert warm == [talk.ask(model="plain", max_tokens=2)[0] for talk in talks]
    assert len(set(warm)) > 1


def test_a_slot_that_the_server_chose_otherwise_than_expected_is_followed(serve):
    """Before llama.cpp 1.0, this route cannot be told its slot. These share too little for a link, but over a tenth."""
    daemon = serve({"m": llama("-c 8192 --cache-ram 0")})
    long = Talk(daemon, route=MESSAGES, system_length=30)
    long.turn()
    Talk(daemon, 1, length=100, route=MESSAGES, system_length=31).turn()
    assert long.turn() > 0.9


def test_a_new_chat_and_a_fork_reuse_what_they_share_with_a_saved_one(serve):
    daemon = serve({"m": llama(ONE_SLOT)})
    talk = Talk(daemon, length=500, system_length=2000)
    talk.turn(300), talk.turn()
    daemon.act("m", "sleep")
    assert Talk(daemon, 1, length=500, system_length=2000).turn() > 0.75
    daemon.act("m", "sleep")
    talk.messages[2:] = [{"role": "user", "content": "another question"}]
    assert talk.turn() > 0.95


def test_a_clients_own_slot_is_honoured_and_what_was_in_it_is_kept(serve):
    daemon = serve({"m": llama("-c 8192 -np 2 --cache-ram 0")})
    first, second = (Talk(daemon, topic, route="/completion") for topic in range(2))
    for talk in (first, second, first):
        reply = daemon.post("/completion", talk.body(id_slot=1)).json
        assert reply["id_slot"] == 1
    assert reply["timings"]["cache_n"] > 1900


def test_a_request_that_takes_every_slot_loses_no_conversation(serve):
    daemon = serve({"m": llama("-c 8192 -np 2 --cache-ram 0")})
    talk = Talk(daemon)
    talk.turn()
    assert daemon.chat("m", n=2).status == 200
    assert talk.turn() > 0.95


@needs_llama_1_0
def test_a_hybrid_model_stays_warm_when_its_last_reply_is_changed(serve):
    daemon = serve({"m": llama(ONE_SLOT, tools.hybrid_model())})
    talks = [Talk(daemon, topic, 400, vocabulary=NUMBERED_WORDS, system_length=10) for topic in range(2)]
    for talk in talks:
        talk.turn()
        talk.messages[1]["content"] = "w1"
    assert min(talk.turn() for talk in talks) > 0.85


def test_a_hybrid_model_never_rolls_back_into_another_conversation(serve):
    """Before llama.cpp 1.0, the checkpoints of what was in a slot outlast a restore."""
    daemon = serve({"m": llama(ONE_SLOT, tools.hybrid_model())})
    longer, other = (Talk(daemon, n, n, vocabulary=NUMBERED_WORDS, system_length=1) for n in (400, 300))
    longer.turn()
    longer.messages[1]["content"] = "w1"
    other.turn()
    answer, _ = longer.ask()
    assert actions(daemon)[-1] == "restored"
    assert answer == longer.ask(cache_prompt=False)[0]


@pytest.mark.parametrize("victim", ["server", "daemon"])
def test_an_idle_conversation_is_on_disk_before_a_kill(serve, victim):
    daemon = serve({"m": {"command": llama(), "save_after": "0.1s"}})
    talk = Talk(daemon)
    talk.turn()
    committed_files(daemon.state_dir)
    if victim == "server":
        os.kill(daemon.unit("m")["pid"], signal.SIGKILL)
        wait_for(lambda: daemon.events("crash"))
    else:
        daemon.process.kill()
        daemon.process.wait()
        daemon.start()
    assert talk.turn() > 0.95


def test_an_idle_conversation_is_saved_again_only_when_a_fifth_is_new_and_replaces_its_copy(serve):
    daemon = serve({"m": {"command": llama(), "save_after": 0}})
    talk = Talk(daemon)
    talk.turn(100)
    committed_files(daemon.state_dir)
    talk.turn(800), talk.turn()
    saves = wait_for(lambda: (saved := daemon.events("cache", action="saved"))[-1]["tokens"] > 2900 and saved)
    assert len(saves) == 2
    wait_for(lambda: [file.stat().st_size for file in committed_files(daemon.state_dir)] == [saves[1]["size_bytes"]])


def test_a_conversation_outlasts_the_servers_own_sleep(serve):
    daemon = serve({"m": {"command": llama("--sleep-idle-seconds 1"), "save_after": 0}})
    talk = Talk(daemon)
    talk.turn()
    wait_for(lambda: daemon.get("/upstream/m/props").json["is_sleeping"])
    wait_for(lambda: "entering sleeping state" in "".join(daemon.get("/control/units/m/logs").json["lines"]))
    assert talk.turn() > 0.95


def test_caches_outlast_a_clean_stop_of_the_daemon(serve):
    daemon = serve({"m": llama()})
    talk = Talk(daemon)
    talk.turn()
    daemon.stop()
    daemon.start()
    assert talk.turn() > 0.95


def overwrite(file):
    with file.open("r+b") as cache:
        cache.seek(100_000)
        cache.write(b"\xff" * 4096)


@pytest.mark.parametrize("damage", [overwrite, lambda file: os.truncate(file, file.stat().st_size - 1024)])
def test_a_damaged_file_gives_a_cold_and_correct_answer(serve, damage):
    daemon = serve({"m": llama()})
    talk = Talk(daemon)
    cold = talk.ask()
    (file,) = put_away(daemon)
    damage(file)
    assert talk.ask() == cold
    assert len(daemon.events("warning", code="cache_damaged")) == 1
    assert not daemon.events("crash")


def test_other_weights_or_cache_types_make_a_cache_stale_but_another_context_does_not(serve, tmp_path):
    model = shutil.copy(tools.fast_model(), tmp_path)
    daemon = serve({"m": llama(model=model)})
    talk = Talk(daemon)
    talk.turn()
    for flags, is_valid in (("-c 8192 -ub 256", True), ("-c 8192 -ctk f32", False)):
        daemon.configure({"m": llama(flags, model)}).post("/control/reload")
        assert (talk.turn() > 0.95) is is_valid
    put_away(daemon)
    shutil.copy2(tools.fast_model(), model)
    assert talk.turn() == 0
    assert not daemon.events("warning", code="cache_refused")


@pytest.mark.parametrize("through_params", [False, True])
def test_nothing_is_restored_or_saved_once_a_request_sets_adapters(serve, through_params):
    lora = {"lora": [{"id": 0, "scale": 0.5}]}
    daemon = serve({"m": {"command": llama(), "alias_params": {"tuned": {"set": lora}}}})
    talk = Talk(daemon)
    talk.turn()
    daemon.act("m", "sleep")
    assert talk.turn(1000, **{"model": "tuned"} if through_params else lora) == 0
    talk.turn()
    daemon.act("m", "sleep")
    assert actions(daemon) == ["saved"]


def test_files_are_private_stay_in_cache_dir_and_are_not_written_again_unchanged(serve, tmp_path):
    daemon = serve({"m": llama()}, server={"cache_dir": str(tmp_path / "shm")})
    talk = Talk(daemon)
    talk.ask()
    (file,) = put_away(daemon, tmp_path / "shm")
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert talk.system[:20] not in file.with_name("manifest.json").read_text()
    talk.ask()
    assert put_away(daemon, tmp_path / "shm") == [file]
    assert daemon.post("/upstream/m/slots/0?action=restore", {"filename": file.name}).status == 403


def test_the_oldest_files_go_when_all_units_together_pass_cache_size(serve):
    daemon = serve({"m": llama(), "n": llama()}, server={"cache_size": "1.5MiB"})
    older, newer = Talk(daemon, unit="n"), Talk(daemon)
    older.turn(), newer.turn()
    daemon.stop()
    assert len(list(daemon.state_dir.rglob("*.kv"))) == 1
    daemon.start()
    assert newer.turn() > 0.95
    assert older.turn() == 0


@pytest.mark.parametrize("slots", ["-np 1", "-c 8192 -np 2"])
def test_past_cache_writes_the_servers_ram_cache_takes_over(serve, slots):
    daemon = serve({"m": llama(slots)}, server={"cache_writes": "1.5MiB"})
    talks = [Talk(daemon, topic) for topic in range(4)]
    for talk in talks:
        talk.turn()
    for talk in talks:
        talk.turn()
    assert min(talk.turn() for talk in talks) > 0.9
    (warning,) = daemon.events("warning", code="cache_not_saved")
    assert "cache_writes" in warning["message"]
    daemon.stop()
    written = daemon.start().get("/control/cache").json["written_today_bytes"]
    assert 1 << 20 < written <= 1.5 * (1 << 20)


def test_a_batch_job_whose_prompts_never_come_back_stops_being_saved(serve, background):
    daemon = serve({"m": llama()})
    for batch in range(8):
        job = [background(daemon.chat, "m", words(8 * batch + n, 400), max_tokens=30) for n in range(8)]
        assert {each.result().status for each in job} == {200}
    assert 0 < len(daemon.events("cache", action="saved")) < 32


def test_a_conversation_that_outgrows_cache_size_keeps_the_copy_that_fitted(serve):
    daemon = serve({"m": llama()}, server={"cache_size": "1MiB"})
    talk = Talk(daemon, length=300)
    talk.turn(1800)
    files = put_away(daemon)
    for _ in range(3):
        talk.turn()
        assert put_away(daemon) == files
    assert "cache_size" in daemon.events("warning", code="cache_not_saved")[0]["message"]


def test_files_that_no_manifest_lists_are_deleted(serve):
    daemon = serve({"m": llama()})
    (folder := daemon.state_dir / "caches" / "of-a-killed-daemon").mkdir(parents=True)
    (stray := folder / "a.kv").touch()
    daemon.ctl("cache", "--clear")
    assert not stray.exists()


def test_a_date_in_the_template_does_not_turn_saving_off(serve):
    """Such a template makes yesterday's files useless, as this flag makes all."""
    daemon = serve({"m": llama(f"{ONE_SLOT} --no-cache-prompt")})
    talks = [Talk(daemon, topic, 400, system_length=1) for topic in range(3)]
    for talk in talks:
        talk.turn()
    edit_manifest(daemon, lambda manifest: [each.update(saved_on="2020-01-01") for each in manifest["saved"]])
    for talk in talks:
        talk.turn()
    assert actions(daemon).count("restored") == 3
    assert not daemon.events("warning", code="cache_useless")


def test_a_request_is_not_sent_to_a_slot_that_still_works_for_a_client_that_left(serve):
    daemon = serve({"m": {"command": llama("-c 32768 -np 3 -kvu"), "save_after": 0}})
    talk = Talk(daemon, length=100)
    with daemon.unanswered("POST", CHAT, chat_body("m", stream=True, **ENDLESS)):
        with daemon.unanswered("POST", CHAT, talk.body(**ENDLESS)):
            wait_for(lambda: "".join(daemon.get("/control/units/m/logs").json["lines"]).count("init sampler") == 2)
        daemon.until("m", in_flight=1)
        talk.turn()
        assert daemon.get("/control/requests").json["requests"][0]["tokens"] < 5000


def no_place(daemon):
    shutil.rmtree(daemon.state_dir / "caches")


def freeze(daemon):
    wait_for(lambda: daemon.events("perf"))  # a save gets as long as the prefill took, or 40 s if that is not known
    os.kill(daemon.unit("m")["pid"], signal.SIGSTOP)


@pytest.mark.parametrize("fault", [no_place, freeze])
def test_a_save_that_fails_or_hangs_means_a_cold_start_and_a_warning(serve, fault):
    daemon = serve({"m": llama()})
    talk = Talk(daemon)
    talk.turn()
    fault(daemon)
    assert daemon.act("m", "sleep").json["state"] == "asleep"
    assert daemon.events("warning", code="cache_not_saved", unit="m")
    assert talk.turn() == 0


def test_a_restore_that_the_server_refuses_means_a_cold_start_and_a_warning(serve):
    daemon = serve({"m": llama()})
    talk = Talk(daemon)
    talk.turn()
    (file,) = put_away(daemon)
    file.write_bytes(b"from some later build")
    edit_manifest(daemon, lambda manifest: manifest["saved"][0].update(size=21, crc32=zlib.crc32(file.read_bytes())))
    assert talk.turn() == 0
    assert daemon.events("warning", code="cache_refused")
    wait_for(lambda: not file.exists())


def test_a_save_that_costs_more_than_the_prefill_is_skipped(serve):
    daemon = serve({"m": llama()})
    Talk(daemon).turn()
    edit_manifest(daemon, lambda manifest: manifest["costs"].update(save_seconds_per_token={"amount": 1, "per": 1}))
    Talk(daemon, 1, system_length=1).turn()
    daemon.act("m", "sleep")
    assert actions(daemon) == ["skipped"]


def test_restores_are_tried_again_after_one_that_was_slow(serve):
    daemon = serve({"m": llama(ONE_SLOT)})
    talks = [Talk(daemon, topic, system_length=1) for topic in range(2)]
    for talk in talks:
        talk.turn()

    def as_slow_as_three_prefills(manifest):
        prefill, (saved, _) = manifest["costs"]["prefill_seconds_per_token"], manifest["saved"]
        seconds = 3 * saved["tokens"] * prefill["amount"] / prefill["per"]
        manifest["costs"]["restore_seconds_per_byte"] = {"amount": seconds, "per": saved["size"]}

    edit_manifest(daemon, as_slow_as_three_prefills)
    shares = [talk.turn() for _ in range(5) for talk in talks]
    assert shares[0] < 0.1
    assert shares[-1] > 0.9


def test_saving_stops_after_three_restores_that_were_not_reused(serve):
    """The real server with its reuse turned off behaves as it does for a hybrid model: it restores, and starts over."""
    daemon = serve({"m": llama("--no-cache-prompt")})
    talk = Talk(daemon)
    for _ in range(6):
        assert talk.turn() == 0
        daemon.act("m", "sleep")
    assert len(daemon.events("warning", code="cache_useless")) == 1
    assert (actions(daemon).count("restored"), actions(daemon)[-1]) == (3, "restored")
    assert "saving is off" in daemon.ctl("cache").stdout
    daemon.act("m", "start")
    assert "--no-cache-idle-slots" not in daemon.server_args("m")


def test_keep_cache_can_be_turned_off(serve):
    daemon = serve({"m": {"command": llama(), "keep_cache": False}})
    Talk(daemon).turn()
    daemon.stop()
    assert not list(daemon.state_dir.rglob("*.kv"))


@pytest.mark.parametrize("slots", ["-c 4608", "-np 1"])
def test_caches_without_a_chain_are_restored_at_the_start_until_they_have_had_their_use(serve, slots):
    def as_version_1(manifest):
        saved = [{key: each[key] for key in ("file", "tokens", "size", "crc32")} for each in manifest.pop("saved")]
        key = manifest["key"]
        manifest.clear()
        manifest.update(version=1, key=key, saved=[each | {"conversation": 7} for each in saved], bytes_per_token=1.0)

    daemon = serve({"m": llama(slots)})
    talks = [Talk(daemon, topic) for topic in range(2)]
    for talk in talks:
        talk.turn()
    edit_manifest(daemon, as_version_1)
    daemon.act("m", "start")
    daemon.act("m", "restart")
    assert actions(daemon) == ["restored"] * 4
    assert min(talk.turn() for talk in talks) > 0.95
    daemon.stop()
    assert len(committed_files(daemon.state_dir)) == 2
    daemon.start().act("m", "start")
    assert not actions(daemon)
    assert min(talk.turn() for talk in talks) > 0.95


def test_supervisorctl_cache_lists_and_clears(serve):
    daemon = serve({"m": {"command": llama(), "aliases": ["alias"], "save_after": 0}, "other": llama()})
    assert "No conversation is saved." in daemon.ctl("cache").stdout
    talk = Talk(daemon)
    talk.headers = {"User-Agent": "claude-cli/2.1.358 (external, sdk-cli)"}
    talk.turn()
    (file,) = put_away(daemon)
    talk.turn()
    (unit,) = json.loads(daemon.ctl("cache", "alias", "--json").stdout)["units"]
    assert (unit["unit"], unit["size_bytes"], unit["restores"]) == ("m", file.stat().st_size, 1)
    assert unit["seconds_saved"] > 0
    listing = daemon.ctl("cache").stdout
    assert "claude-cli" in listing
    assert "m: 1 conversation, 1 MiB; 1 restore saved" in listing
    assert daemon.ctl("cache", "other", "--clear").stdout.startswith("deleted 0 conversations")
    assert "there is no unit" in daemon.ctl("cache", "nope", "--clear").stderr
    assert daemon.ctl("cache", "--clear").stdout.startswith("deleted 1 conversation (")
    assert not file.exists()
    daemon.stop()
    assert not list(daemon.state_dir.rglob("*.kv"))
