"""The daemon's peak memory (VmHWM) while clients send far more than `max_buffered`, with a new daemon for each case.

The unit is held until every client has been queued or refused. It then takes all the bodies, and dies once on the
way, so that their prompts are measured and sent again.
"""

import argparse
import http.client
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from contrib.bench.costs import peak_mib
from tests.support.daemon import Daemon, wait_for

MIB = 1 << 20
CHAT = "/v1/chat/completions"
SINK = {"command": [sys.executable, "-m", "contrib.bench.parts.sink", "${PORT}"], "gpus": [], "max_requests": 2000}
SHAPED = {"params": {"set": {"top_k": 5}}, "max_tokens": 100}


def chat(size: int, word: str = "word ") -> bytes:
    messages = [{"role": "user", "content": word * (size // len(word.encode()))}]
    return json.dumps({"model": "m", "messages": messages}, ensure_ascii=False).encode()


def token_ids(key: str) -> bytes:
    return b'{"model": "m", "%s": [%s1]}' % (key.encode(), b"1234," * (2 * MIB))


def form() -> bytes:
    part = b'--cut\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    return part % (b"model", b"m") + part % (b"file", b"x" * 60 * MIB) + b"--cut--\r\n"


@dataclass
class Case:
    body: Callable[[], bytes] = lambda: chat(60 * MIB)
    clients: int = 20
    path: str = CHAT
    unit: dict[str, object] = field(default_factory=dict)
    content_type: str = "application/json"
    is_chunked: bool = False


CASES = {
    "plain": Case(),
    "shaped": Case(unit=SHAPED),
    "non-ascii": Case(lambda: chat(60 * MIB, "word é 😀 "), unit=SHAPED),
    "chunked": Case(is_chunked=True),
    "token-ids": Case(lambda: token_ids("prompt"), 60, "/completion", SHAPED),
    "embeddings": Case(lambda: token_ids("input"), 60, "/v1/embeddings", SHAPED),
    "form": Case(form, 20, "/v1/audio/transcriptions", {"model": "other"}, "multipart/form-data; boundary=cut"),
    "upstream": Case(path="/upstream/m/anything"),
    "many": Case(lambda: chat(900_000), 700, unit=SHAPED),
}


def in_chunks(body: bytes) -> Iterator[bytes]:
    return (body[start : start + MIB] for start in range(0, len(body), MIB))


def post(port: int, case: Case, body: bytes) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        headers = {"Content-Type": case.content_type}
        connection.request("POST", case.path, in_chunks(body) if case.is_chunked else body, headers)
        return connection.getresponse().status


def measure(name: str, bound_mib: int) -> None:
    case, body = CASES[name], CASES[name].body()
    with tempfile.TemporaryDirectory(prefix="bench") as folder, closing(Daemon(Path(folder))) as daemon:
        daemon.configure({"m": SINK | case.unit}, {"max_buffered": f"{bound_mib}MiB"}).start()
        with ThreadPoolExecutor(case.clients) as pool, daemon.frozen("m") as pid:
            idle, began = peak_mib(daemon), time.perf_counter()
            replies = [pool.submit(post, daemon.port, case, body) for _ in range(case.clients)]
            wait_for(lambda: sum(each.done() for each in replies) + held(daemon) >= case.clients, 300)
            os.kill(pid, signal.SIGKILL)
        statuses = ", ".join(f"{n} x {status}" for status, n in sorted(Counter(r.result() for r in replies).items()))
        peak, seconds = peak_mib(daemon), time.perf_counter() - began
        ratios = f"{peak / bound_mib:.2f}x the bound, {(peak - idle) / bound_mib:.2f}x over idle ({idle:.0f} MiB)"
        print(f"  {name:<11} {len(body) / MIB:4.1f} MiB each: {peak:5.0f} MiB, {ratios}; {statuses}; {seconds:.1f} s")


def held(daemon: Daemon) -> int:
    return len(daemon.get("/control/requests").json["requests"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run memory", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--bounds", nargs="+", type=int, default=[512, 128], metavar="MIB")
    args = parser.parse_args()
    for bound_mib in args.bounds:
        print(f"max_buffered = {bound_mib} MiB")
        for name in args.only:
            measure(name, bound_mib)


if __name__ == "__main__":
    main()
