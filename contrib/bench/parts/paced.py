"""Both ends of a stream of 100 tokens a second, each of which carries the time that it was sent.

They speak HTTP by hand so that, on two cores, the proxy between them is what is measured. As a server, usage: PORT
"""

import asyncio
import json
import re
import sys
import time

TOKEN_SECONDS = 0.01
LOG_LINE = "0.01.146.481 I slot launch_slot_: id  3 | task 0 | processing task, is_child = 0\n"
_EVENT = (
    b'data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":" @%.6f"}}],"created":1798205730,'
    b'"id":"chatcmpl-7Tn6J5fsJhqs8K1I953MTjO5Eqq9CnA4","model":"model.gguf","object":"chat.completion.chunk"}\n\n'
)
_SENT_AT = re.compile(rb' @(\d+\.\d{6})"')


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    request = json.loads(await reader.readexactly(int(length[1]))) if length else {}
    for _ in range(request.get("log_lines", 0) // 1000):
        sys.stderr.write(LOG_LINE * 1000)
    if request.get("stream"):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        began = time.monotonic()
        for count in range(request["max_tokens"]):
            await asyncio.sleep(began + count * TOKEN_SECONDS - time.monotonic())
            writer.write(_EVENT % time.monotonic())
        writer.write(b"data: [DONE]\n\n")
    else:
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")
    writer.close()


async def _delays_of_one(port: int, model: str, tokens: int, start_after: float) -> list[float]:
    await asyncio.sleep(start_after)
    body = json.dumps({"model": model, "stream": True, "max_tokens": tokens, "messages": []}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    delays, rest = list[float](), b""
    while data := await reader.read(1 << 16):
        whole, _, rest = (rest + data).rpartition(b"\n")
        now = time.monotonic()
        delays += [now - float(sent) for sent in _SENT_AT.findall(whole)]
    writer.close()
    if len(delays) != tokens:
        raise RuntimeError(f"{len(delays)} of {tokens} tokens arrived")
    return delays


def delays(port: int, model: str, streams: int, seconds: float) -> list[float]:
    """Of every token, sorted. The streams begin over the first second."""

    async def gather() -> list[list[float]]:
        tokens = round(seconds / TOKEN_SECONDS)
        return await asyncio.gather(*(_delays_of_one(port, model, tokens, n / streams) for n in range(streams)))

    return sorted(delay for stream in asyncio.run(gather()) for delay in stream)


async def serve(port: int) -> None:
    async with await asyncio.start_server(answer, "127.0.0.1", port, backlog=1024) as server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
