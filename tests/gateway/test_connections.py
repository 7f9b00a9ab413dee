"""Connections are bounded in number and in idle time."""

import http.client
import json
import resource
import select
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.daemon import ENDLESS, chat_body, free_port, llama, standin, wait_for

CHAT = "/v1/chat/completions"
HASTY = "connections.LONGEST_IDLE = 1; body.LONGEST_PAUSE = 1"
FEW_FILES = "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"


@pytest.fixture
def serve_after(new_daemon):
    """Starts a daemon in a process that has first run this statement."""

    def start(statement, units, env=None, **server):
        imports = "import resource; from supervisor.gateway import body, connections"
        script = f"{imports}; {statement}; from supervisor.cli.daemon import main; main()"
        daemon = new_daemon(env).configure(units, server)
        return daemon.start("-c", script, "--config", daemon.config, program=sys.executable)

    return start


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(port, data=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
            client.sendall(data)
            return client

        yield connect


def post(path, body, length=None):
    data = json.dumps(body).encode()
    return b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        path.encode(),
        length or len(data),
        data,
    )


def reply_to(client):
    (reply := http.client.HTTPResponse(client)).begin()
    return reply


def until_closed(client):
    received = b""
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 20):
            received += data
    return received


def is_connected(daemon, client):
    return any(each.raddr == client.getsockname() for each in psutil.Process(daemon.process.pid).net_connections())


def test_the_limit_on_open_files_is_raised_for_the_servers_too(serve_after):
    daemon = serve_after("resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))", {"m": llama()})
    assert resource.prlimit(daemon.act("m", "start").json["pid"], resource.RLIMIT_NOFILE) == (1000, 1000)


def test_silent_connections_on_any_listener_give_way_oldest_first(serve_after, connect):
    own = free_port()
    daemon = serve_after(FEW_FILES, {"m": {"command": llama(), "listen": f"127.0.0.1:{own}"}})
    oldest = connect(daemon.port)
    for port in (daemon.port, own) * 140:
        connect(port)
    assert daemon.get("/health").status == 200
    assert daemon.ctl("status").returncode == 0
    assert daemon.chat("m").status == 200
    assert not is_connected(daemon, oldest)


def test_requests_beyond_the_open_files_get_429_and_leave_room_for_control(serve_after, connect):
    daemon = serve_after(FEW_FILES, {"m": llama("--threads-http 64")})
    with daemon.frozen("m"):
        clients = [connect(daemon.port, post(CHAT, chat_body("m", max_tokens=1))) for _ in range(200)]
        last = reply_to(clients.pop())
        assert (last.status, last.headers["Retry-After"]) == (429, "1")
        assert daemon.get("/health").status == 200
        assert daemon.ctl("status").returncode == 0
    assert {reply_to(client).status for client in clients} == {200, 429}
    assert daemon.chat("m").status == 200


def test_followers_cannot_crowd_out_health_or_supervisorctl(serve_after, connect):
    daemon = serve_after(FEW_FILES, {"m": llama()})
    follow = b"GET /logs/stream HTTP/1.1\r\nHost: localhost\r\n\r\n"
    assert {reply_to(connect(daemon.port, follow)).status for _ in range(80)} == {200, 429}
    assert daemon.get("/health").status == 200
    assert daemon.ctl("status").returncode == 0


def test_idle_connections_are_closed_and_working_ones_are_not(serve_after, connect, simgpu):
    comfy = {"kind": "comfyui", "command": standin("comfyui"), "gpus": []}
    long = {"command": llama("--context-shift"), "gpus": []}
    daemon = serve_after(HASTY, {"m": llama(), "long": long, "comfy": comfy}, simgpu(1000).env)
    daemon.act("comfy", "start")
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    upgrade += b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    with daemon.frozen("m"):
        waiting = connect(daemon.port, post(CHAT, chat_body("m")))
        unending = [
            connect(daemon.port, post(CHAT, chat_body("long", stream=True, **ENDLESS))),
            connect(daemon.port, b"GET /logs/stream/m?no-history HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            connect(daemon.port, b"GET /upstream/comfy/ws HTTP/1.1\r\nHost: localhost\r\n%s\r\n" % upgrade),
        ]
        assert [reply_to(client).status for client in unending] == [200, 200, 101]
        silent, half_a_header = connect(daemon.port), connect(daemon.port, b"GET /health HTTP/1.1\r\nHo")
        kept_alive = connect(daemon.port, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        stalled = connect(daemon.port, post(CHAT, {}, length=1000))
        assert until_closed(silent) == until_closed(half_a_header) == b""
        assert until_closed(kept_alive).startswith(b"HTTP/1.1 200")
        assert until_closed(stalled).startswith(b"HTTP/1.1 408")
        assert all(is_connected(daemon, client) for client in unending)
    assert reply_to(waiting).status == 200


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nX-Slow: ", post(CHAT, {}, 10**6)], ids=["header", "body"])
def test_trickling_is_no_activity(serve_after, connect, start):
    daemon = serve_after(HASTY, {"m": llama()})
    client = connect(daemon.port, start)
    with pytest.raises(ConnectionError):
        wait_for(lambda: not client.send(b" "), 20)


def test_a_large_reply_is_dropped_if_it_is_not_read_but_not_if_it_is_read_slowly(serve_after, connect):
    daemon = serve_after(HASTY, {"m": llama()})
    request = post("/tokenize", {"model": "m", "content": "a " * 250_000, "with_pieces": True})
    slow = reply_to(connect(daemon.port, request))
    taken = []

    def sip_until(condition):
        wait_for(lambda: taken.append(slow.read(8192)) or condition())

    deaf = connect(daemon.port, request)
    sip_until(lambda: select.select([deaf], [], [], 0)[0])
    sip_until(lambda: not is_connected(daemon, deaf))
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        reply_to(deaf).read()
    assert json.loads(b"".join(taken) + slow.read())["tokens"]


def test_a_tls_handshake_that_never_ends(serve_after, connect, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    daemon = serve_after(f"{HASTY}; {FEW_FILES}", {"m": llama()}, tls_cert=str(cert), tls_key=str(key))
    unfinished = [connect(daemon.port, start) for start in (b"", b"\x16\x03\x01", b"GET / HTTP/1.1\r\n") * 40]
    context = ssl.create_default_context(cafile=cert)
    with context.wrap_socket(connect(daemon.port), server_hostname="127.0.0.1") as client:
        client.sendall(post(CHAT, chat_body("m", padding="x" * 3_000_000)))
        assert until_closed(client).startswith(b"HTTP/1.1 200")
    for client in unfinished:
        until_closed(client)


def test_malformed_http_is_refused_with_no_traceback(serve_after, connect):
    daemon = serve_after(HASTY, {"m": llama()})
    chunked = b"POST %s HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    for request in (
        b"\x00\x01\r\n\r\n",
        b"GET /health HTTP/1.1\r\nno colon\r\n\r\n",
        b"GET /health HTTP/1.1\r\nX: %s\r\n\r\n" % (b"x" * 10_000),
        b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"GET http://localhost:port/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"POST /health HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
    ):
        assert b" 400 " in until_closed(connect(daemon.port, request)), request
    for path in (CHAT.encode(), b"/nowhere"):
        client = connect(daemon.port, chunked % path)
        first = client.recv(1000)
        client.sendall(b"not a chunk\r\n")
        assert b"HTTP/1.1 4" in first + until_closed(client)
