import base64
import ssl
import subprocess
from urllib.request import urlopen

import pytest

from tests.support.daemon import Daemon, chat_body, llama

FRIEND = "https://chat.example"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    server = {"api_keys": ["user"], "admin_keys": ["admin"], "allowed_origins": [FRIEND]}
    daemon = Daemon(tmp_path_factory.mktemp("locked")).configure({"a": llama()}, server)
    yield daemon.start()
    daemon.close()
    assert "Traceback" not in daemon.log.read_text()


def basic(key):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{key}".encode()).decode()}


@pytest.mark.parametrize(
    ("headers", "inference", "control"),
    [
        ({}, 401, 401),
        ({"Authorization": "Bearer wrong"}, 401, 401),
        ({"Authorization": b"Basic \xff="}, 401, 401),
        ({"Authorization": "Bearer user"}, 200, 403),
        ({"x-api-key": "user"}, 200, 403),
        ({"Authorization": "bearer admin"}, 200, 200),
        (basic("admin"), 200, 200),
        ({"x-api-key": "admin", "Origin": "https://other.example", "Host": "box.example"}, 200, 200),
        (basic("admin") | {"Origin": "https://other.example"}, 403, 403),
    ],
)
def test_keys(locked, headers, inference, control):
    statuses = [locked.get(path, headers).status for path in ("/health", "/v1/models", "/control/status")]
    assert statuses == [200, inference, control]


def test_the_socket_needs_no_key(locked):
    assert locked.ctl("status").returncode == 0


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "app://obsidian.md"},
        {"Origin": "http://localhost:1", "Host": "localhost:1"},
        {"Host": "host.docker.internal:8080"},
        {"Host": "[::1]:8080"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"},
    ],
)
def test_the_browser_guard_lets_in(daemon, headers):
    assert daemon.get("/v1/models", headers).status == 200


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"Origin": "https://other.example"}, 'allowed_origins = ["https://other.example"]'),
        ({"Origin": "null"}, 'allowed_origins = ["null"]'),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 'allowed_origins = ["*"]'),
        ({"Host": "other.example:8080"}, 'allowed_hosts = ["other.example"]'),
    ],
)
def test_the_browser_guard_refuses_with_the_line_that_would_allow_it(daemon, headers, remedy):
    reply = daemon.get("/control/status", headers)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert remedy in reply.error["message"]


def test_a_preflight_needs_no_key_and_allows_the_sdks_headers(locked):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-stainless-os"}
    reply = locked.request("OPTIONS", "/v1/messages", None, asks | {"Origin": FRIEND})
    assert (reply.status, reply.headers["Access-Control-Allow-Headers"]) == (204, "x-stainless-os")
    assert locked.request("OPTIONS", "/v1/messages", None, asks | {"Origin": "https://other.example"}).status == 403


@pytest.mark.parametrize("stream", [False, True])
def test_our_cors_header_replaces_the_servers(locked, stream):
    def allowed(origin):
        reply = locked.post(
            "/v1/chat/completions", chat_body("a", stream=stream), {"x-api-key": "user", "Origin": origin}
        )
        return reply.status, reply.headers.get_all("Access-Control-Allow-Origin")

    assert allowed(FRIEND) == (200, [FRIEND])
    assert allowed("https://other.example") == (200, None)


def test_tls(serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    daemon = serve({"a": llama()}, server={"tls_cert": str(cert), "tls_key": str(key)})
    trust = ssl.create_default_context(cafile=cert)
    with urlopen(f"https://127.0.0.1:{daemon.port}/tokenize", b'{"content": "hi"}', context=trust) as reply:
        assert reply.headers["X-Supervisor-Unit"] == "a"
