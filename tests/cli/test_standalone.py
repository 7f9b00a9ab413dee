import json
import shlex
import subprocess
from urllib.request import urlopen

import pytest

from supervisor.config.standalone import standalone_config
from supervisor.config.tables import ConfigError
from tests.support.daemon import BIN, chat_body, free_port, llama

KEY = {"Authorization": "Bearer s3cret"}


def test_it_stands_where_the_command_would_have(new_daemon):
    port = free_port()
    daemon = new_daemon().start("--", *shlex.split(llama(f"--host 0.0.0.0 --port {port} --api-key s3cret")))

    assert daemon.port == port
    assert daemon.chat("gpt-4o").status == 401
    for model in ("gpt-4o", "anything/else"):
        assert daemon.post("/v1/chat/completions", chat_body(model), KEY).json["usage"]["completion_tokens"] == 4
    assert daemon.get("/props", KEY).json["default_generation_settings"]["n_ctx"] == 4096
    assert daemon.get("/control/status", KEY).status == 403
    (unit,) = json.loads(daemon.ctl("status", "--json").stdout)["units"]
    assert (unit["name"], unit["state"]) == ("fast.gguf", "ready")
    assert "s3cret" not in daemon.log.read_text()
    assert not [entry["message"] for entry in daemon.log_entries() if entry.get("code") == "config"]


def test_beyond_loopback_without_a_key_only_inference_is_open(new_daemon):
    daemon = new_daemon().start("--", llama("--host 0.0.0.0 --port 0"))

    assert daemon.chat("any").status == 200
    assert daemon.act("all", "stop").status == 403
    assert daemon.ctl("stop", "all").returncode == 0


@pytest.mark.parametrize(
    ("command", "listen"),
    [
        ("llama-server -m m", "127.0.0.1:8080"),
        ("llama-server --port ${PORT}", "127.0.0.1:8080"),
        ("LLAMA_ARG_PORT=9 taskset -c 0 llama-server --host localhost", "localhost:9"),
        ("docker run -p 127.0.0.1:${PORT}:80 image --host 0.0.0.0 --port 80", "127.0.0.1:8080"),
    ],
)
def test_the_address(command, listen):
    assert standalone_config(command.split()).server.listen == listen


@pytest.mark.parametrize(
    "flags",
    [
        "--port http",
        "--api-key-file missing",
        "--api-prefix /x",
        "--connect",
        "--host 127.0.0.1,a.sock",
        "--ssl-key-file k",
    ],
)
def test_what_it_cannot_stand_in_for_is_refused(flags):
    with pytest.raises(ConfigError):
        standalone_config(["llama-server", *flags.split()])


def test_it_listens_at_each_of_several_hosts(new_daemon):
    daemon = new_daemon().start("--", llama(f"--host 127.0.0.1,127.0.0.2 --port {free_port()}"))
    for host in ("127.0.0.1", "127.0.0.2"):
        with urlopen(f"http://{host}:{daemon.port}/v1/chat/completions", json.dumps(chat_body("m")).encode()) as reply:
            assert reply.status == 200


def test_stray_requests_wake_nothing_and_a_flag_admits_a_web_page(new_daemon):
    page = {"Origin": "https://chat.example"}
    daemon = new_daemon().start(
        "--listen", "127.0.0.1:0", "--allow-origin", page["Origin"], "--", *shlex.split(llama())
    )
    daemon.act("all", "sleep")
    assert [daemon.get(path, page).status for path in ("/robots.txt", "/v1/health", "/v1/models")] == [503, 200, 200]
    assert daemon.status()["units"][0]["state"] == "asleep"
    assert "--allow-origin" in daemon.get("/v1/models", {"Origin": "https://other.example"}).error["message"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["modles"], "modles is not a folder"),
        (["./model.gguf"], "./model.gguf is not a folder"),
        (["llama-server", "--config", "."], "give one of these"),
        (["llama-server", "--listen", "0.0.0.0:0"], "use a config file"),
        (["./llama-server", "--", "-c", "4096"], "a folder takes no flags"),
        (["--", "llama-server", "--api-prefix", "/x"], "cannot stand in for --api-prefix"),
    ],
)
def test_folders_are_told_from_a_command_and_from_a_mistake(tmp_path, args, cause):
    (tmp_path / "model.gguf").touch()
    (tmp_path / "llama-server").mkdir()
    argv = [BIN / "llama-supervisor", *args]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
