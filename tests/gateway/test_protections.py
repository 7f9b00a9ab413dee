"""What llama-server protects by itself stays protected behind the supervisor."""

import json
import shlex
import socket
import subprocess
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil
import pytest

from supervisor.config.reader import load_config
from supervisor.config.standalone import standalone_config
from supervisor.config.tables import ConfigError
from tests.support.daemon import BIN, chat_body, llama, needs_llama_1_0, wait_for

CHAT = "/v1/chat/completions"
OPEN = {"listen": "0.0.0.0:0", "allow_open": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def from_the_network(daemon, path, body):
    """The status and body of a request to this machine's own network address."""
    own = [each.address for card in psutil.net_if_addrs().values() for each in card if each.family == socket.AF_INET]
    if not (address := next((each for each in own if not each.startswith("127.")), None)):
        pytest.skip("this machine has only loopback")
    request = Request(f"http://{address}:{daemon.port}{path}", json.dumps(body).encode())
    try:
        with urlopen(request) as reply:
            return reply.status, reply.read()
    except HTTPError as error:
        return error.code, error.read()


@pytest.mark.parametrize(
    "command",
    [
        "llama-server --host 0.0.0.0 --agent",
        "llama serve --host :: -ag",
        "llama-server --host 127.0.0.1,192.168.1.5 --tools exec_shell_command",
        "llama-server --host 0.0.0.0 --mcp_servers_config mcp.json",
        "llama-server --host 0.0.0.0 --no-webui-mcp-proxy --ui-mcp-proxy",
        "LLAMA_ARG_TOOLS=all LLAMA_ARG_HOST=0.0.0.0 llama-server",
        "llama-server --host 0.0.0.0 --agent --api-key ,",
        "LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS=no llama-server --host 0.0.0.0 --agent",
    ],
)
def test_tools_with_no_key_are_not_offered_to_the_network(command):
    with pytest.raises(ConfigError, match="can run commands"):
        standalone_config(command.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--agent",
        "--agent --host localhost,::1",
        "--host 0.0.0.0 --agent --api-key k",
        "--host 0.0.0.0 --agent --no-agent",
        "--host 0.0.0.0 --agent --allow-unauthenticated-tools",
    ],
)
def test_what_the_bare_server_allows_is_allowed(flags):
    assert standalone_config(["llama-server", *flags.split()]).units


@pytest.mark.parametrize(
    ("unit", "server"),
    [
        ({"command": "llama-server --agent --api-key only-for-the-socket"}, OPEN),
        ({"command": "llama-server --agent", "listen": "0.0.0.0:9"}, {"allow_open": True}),
        ({"kind": "generic", "command": "llama-server --agent --port ${PORT}"}, OPEN),
        ({"command": "sh -c 'llama-server --tools all --port ${PORT}'"}, OPEN),
    ],
)
def test_nor_by_a_config(new_daemon, unit, server):
    daemon = new_daemon()
    with pytest.raises(ConfigError, match=r"\[units.m\]: its tools"):
        load_config(daemon.configure({"m": unit}, server).config)
    assert load_config(daemon.configure({"m": unit}, server | {"api_keys": ["k"]}).config)


def test_the_refusal_is_exit_2(new_daemon):
    command = [BIN / "llama-supervisor", "--listen", "0.0.0.0:0", "--", *shlex.split(llama("--tools read_file"))]
    refused = subprocess.run(command, env=new_daemon().env, capture_output=True, text=True, timeout=60, check=False)
    assert (refused.returncode, "set --api-key" in refused.stderr) == (2, True)


def test_nor_by_a_reload_that_cannot_move_the_listener_yet(serve):
    daemon = serve({"m": llama()}, server=OPEN)
    daemon.configure({"m": llama("--tools read_file")}, {"allow_open": True})
    assert "until the daemon restarts" in daemon.ctl("reload").stderr


def test_tools_that_a_script_may_hide_are_closed_to_other_machines_and_to_rebound_names(serve):
    daemon = serve({"m": llama()}, server=OPEN)
    status, body = from_the_network(daemon, "/upstream/m//tools", {"tool": "get_info"})
    assert (status, b"closed to other machines" in body) == (403, True)
    assert daemon.get("/upstream/m/tools", {"Host": "rebound.example"}).error["code"] == "foreign_page"
    assert daemon.get("/upstream/m/tools").error["code"] == "not_running"


@pytest.mark.parametrize("given", ["flag", "variable"])
def test_a_key_file_as_people_write_it(new_daemon, tmp_path, given):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# ours\r\nfirst \r\n\r\n# old-key\r\nsecond\r\n")
    daemon = new_daemon({"LLAMA_ARG_API_KEY_FILE": str(file)} if given == "variable" else {})
    daemon.start("--", llama("--port 0" + f" --api-key-file {file}" * (given == "flag")))
    keys = ("first", "second", "# old-key", "# ours", "")
    assert [daemon.post(CHAT, chat_body("m"), bearer(key)).status for key in keys] == [200, 200, 401, 401, 401]
    assert daemon.get("/control/status").status == 401
    daemon.ctl("sleep", "all")
    wait_for(lambda: any(entry.get("action") == "saved" for entry in daemon.log_entries()))


@needs_llama_1_0
def test_a_key_that_the_command_does_not_show_is_still_asked_of_clients(serve, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("api-key = hidden\napi-prefix = /llama\n")
    daemon = serve({"m": llama()}, env={"XDG_CONFIG_HOME": str(tmp_path)})
    statuses = [daemon.post(CHAT, chat_body("m"), headers).status for headers in ({}, bearer("no"), bearer("hidden"))]
    assert statuses == [401, 401, 200]


def test_a_units_own_key_still_guards_its_tools(serve):
    daemon = serve({"m": llama("--api-key own --tools read_file")})
    assert daemon.chat("m").status == 200
    assert [daemon.get("/upstream/m/tools", headers).status for headers in ({}, bearer("own"))] == [401, 200]


@needs_llama_1_0
def test_an_allowed_page_may_chat_with_a_server_that_has_tools_but_not_run_them(serve):
    page = {"Origin": "https://chat.example", "Sec-Fetch-Site": "cross-site"}
    daemon = serve({"m": llama("--tools read_file")}, server={"allowed_origins": [page["Origin"]]})
    assert daemon.post(CHAT, chat_body("m"), page).status == 200
    assert [daemon.get("/upstream/m/tools", headers).status for headers in ({}, page)] == [200, 403]
