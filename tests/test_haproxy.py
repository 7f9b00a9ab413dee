"""The shipped config, in the real HAProxy, before two daemons."""

import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.daemon import ROOT, Daemon, chat_body, free_port, llama, needs_program, wait_for

pytestmark = needs_program("haproxy")
SYSTEM = {"role": "system", "content": "Be brief. " * 20_000}


@contextmanager
def balanced(folder):
    """Each daemon has its own name for the model, so a reply says who gave it."""
    with ExitStack() as stack:
        daemons, proxy = {}, Daemon(folder / "proxy")
        stack.callback(proxy.close)
        for name in ("one", "two"):
            daemons[name] = Daemon(folder / name).configure({name: {"command": llama(), "aliases": ["m"]}})
            stack.callback(daemons[name].close)
            daemons[name].start()
        proxy.port = free_port()
        ports = iter([proxy.port, *(daemon.port for daemon in daemons.values())])
        shipped = (ROOT / "contrib/haproxy.cfg").read_text()
        config, count = re.subn(
            r"(?m)^( +(?:bind|server \w+)) \S+", lambda m: f"{m[1]} 127.0.0.1:{next(ports)}", shipped
        )
        assert count == 3
        proxy.config.write_text(config)
        proxy.process = subprocess.Popen(["haproxy", "-db", "-f", proxy.config])
        haproxy = psutil.Process(proxy.process.pid)
        wait_for(lambda: any(socket.status == psutil.CONN_LISTEN for socket in haproxy.net_connections()))
        yield proxy, daemons


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with balanced(tmp_path_factory.mktemp("haproxy")) as (proxy, _):
        yield proxy


def server_of(proxy, messages, headers=None):
    return proxy.post("/v1/messages/count_tokens", chat_body("m", messages=messages), headers).headers[
        "X-Supervisor-Unit"
    ]


@pytest.mark.parametrize(
    "opening",
    [
        lambda text: [{"role": "user", "content": text}],
        lambda text: [SYSTEM, {"content": f"猫 \\u {text}", "role": "user"}],
        lambda text: [{"role": "user", "content": [{"type": "text", "text": text}]}],
    ],
    ids=["plain", "long system prompt", "parts"],
)
def test_a_conversation_stays_and_conversations_spread(proxy, opening):
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    homes = [{server_of(proxy, opening(f"topic {n}") + more * turn) for turn in range(2)} for n in range(6)]
    assert set(map(frozenset, homes)) == {frozenset({"one"}), frozenset({"two"})}


def test_a_session_header_comes_first(proxy):
    topics = [[{"role": "user", "content": f"topic {n}"}] for n in range(6)]
    assert len({server_of(proxy, topic, {"X-Session-Id": "mine"}) for topic in topics}) == 1
    assert len({server_of(proxy, topics[0], {"X-Session-Id": str(n)}) for n in range(8)}) == 2


def test_no_request_fails_when_a_daemon_is_killed_under_load(tmp_path, background):
    with balanced(tmp_path) as (proxy, daemons):
        replies, enough = [], threading.Event()

        def converse(topic):
            while not enough.is_set():
                replies.append(proxy.chat("m", f"topic {topic}", max_tokens=30, ignore_eos=True))

        clients = [background(converse, topic) for topic in range(6)]
        wait_for(lambda: len({reply.headers["X-Supervisor-Unit"] for reply in replies}) == 2)
        wait_for(lambda: daemons["one"].unit("one")["in_flight"])
        daemons["one"].process.kill()
        before = len(replies)
        wait_for(lambda: len(replies) > before + 30)
        enough.set()
        for client in clients:
            client.result()
        assert {reply.status for reply in replies} == {200}
        assert {proxy.chat("m", f"topic {topic}").headers["X-Supervisor-Unit"] for topic in range(6)} == {"two"}
