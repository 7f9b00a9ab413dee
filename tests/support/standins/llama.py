"""Answers like llama-server, and has whichever fault the prompt names. Usage: PORT [OPTION...]

With --front URL, it passes a real server's answers on instead, and dies after as many pieces of text as the file
`cut` says: a signal from outside cannot be aimed at one token. The last streamed request is kept in `last_request`.
"""

import argparse
import asyncio
import json
import os
import signal
import socket
import time
from pathlib import Path

from aiohttp import ClientSession, web

UNFINISHED = {
    "die in tool call": [{"content": "Well"}, {"tool_calls": [{"index": 0, "function": {"arguments": '{"a'}}]}],
}
DEVICE_LOST = "ggml_vulkan: device lost on Vulkan0"
ERRORS = {
    "compute error": (500, "Compute error."),
    "corrupt slot": (500, "decode() failed: vk::Device::allocateMemory: ErrorOutOfDeviceMemory"),
    "no ram to parse": (400, "std::bad_alloc"),
}
faults = set()
workers = []


def is_first_time(name):
    """Across restarts."""
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first


def tally(name):
    Path(name).write_text(Path(name).read_text() + "|")


def take_cut(request_body):
    Path("last_request").write_bytes(request_body)
    pieces = int(Path("cut").read_text())
    Path("cut").write_text("-1")
    return pieces


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


async def health(request):
    for line in args.log_when_ready:
        await asyncio.sleep(0.005)  # so that a line comes while the daemon pauses after reading the one before
        print(line, flush=True)
    return web.json_response({"status": "ok"})


async def chat(request):
    prompt = (await request.json())["messages"][0]["content"]
    if prompt == "abort":
        print("ggml.c:1: GGML_ASSERT(n_tokens > 0) failed", flush=True)
        os.abort()
    ask_workers()
    if prompt.startswith("take "):
        await asyncio.sleep(float(prompt.split()[1]))
    if prompt == "die once in a tool call":
        return await call_a_tool(request, dies=is_first_time(prompt))
    if prompt in UNFINISHED:
        response = await open_stream(request)
        for delta in UNFINISHED[prompt]:
            await response.write(b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": delta}]}).encode())
        die()
    if prompt in ("null errors", "end early"):
        response = await open_stream(request)
        chunk = {"choices": [{"index": 0, "delta": {"content": "Well"}}], "error": None}
        await response.write(b"data: %s\n\n" % json.dumps(chunk).encode())
        return response if prompt == "end early" else await asyncio.Event().wait()
    if prompt in ("hang up", "lose device", *ERRORS) and is_first_time(prompt):
        faults.add(prompt)
    if "hang up" in faults or prompt == "always hang up":
        faults.discard("hang up")
        request.transport.abort()
    for fault in faults & ERRORS.keys():
        status, message = ERRORS[fault]
        if fault == "corrupt slot":
            faults.symmetric_difference_update({fault, "answer wrongly"})
        error = {"code": status, "message": message, "type": "server_error"}
        return web.Response(status=status, text=json.dumps({"error": error}, separators=(",", ":")))
    if "lose device" in faults:
        print(DEVICE_LOST, flush=True)
        await asyncio.Event().wait()
    message = {"role": "assistant", "content": "wrong" if "answer wrongly" in faults else "ok"}
    return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


async def call_a_tool(request, dies):
    response = await open_stream(request)

    async def send(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        await response.write(b"data: %s\n\n" % json.dumps({"choices": [choice]}).encode())

    await send({"role": "assistant", "content": None})
    await send({"tool_calls": [{"index": 0, "id": "1", "function": {"name": "f", "arguments": '{"a'}}]})
    if dies:
        die()
    await send({"tool_calls": [{"index": 0, "function": {"arguments": '": 1}'}}]})
    await send({}, "tool_calls")
    return response


def ask_workers():
    """Blocks for as long as one is frozen, as the real server does."""
    for worker in workers:
        worker.send(b"?")
        if not worker.recv(1):
            print("ggml-rpc.cpp:1: Remote RPC server crashed or returned malformed response", flush=True)
            os.abort()


async def realtime(request):
    await (session := web.WebSocketResponse()).prepare(request)
    async for message in session:
        await session.send_str(message.data)
    return session


async def slot_that_waits_for_audio(request):
    tally("slots_asked")
    return web.json_response([{"id": 0, "id_task": 1, "is_processing": True}])


async def no_streams(request):
    return web.json_response([])


async def front(request):
    async with ClientSession() as session, session.post(args.front + request.path, json=await request.json()) as reply:
        if reply.content_type != "text/event-stream":
            return web.json_response(await reply.json(), status=reply.status)
        left = take_cut(await request.read())
        response = await open_stream(request)
        while event := await reply.content.readuntil(b"\n\n"):
            await response.write(event)
            left -= b"data: {" in event and bool(text_of(json.loads(event.partition(b"data: ")[2])))
            if left == 0:
                die()
        return response


def text_of(event):
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or event.get("delta") or {}
    texts = [delta] if isinstance(delta, str) else map(delta.get, ("content", "reasoning_content", "text", "thinking"))
    return next(filter(None, (event.get("content"), choice.get("text"), *texts)), "")


def download(seconds):
    with Path("download").open("wb", buffering=0) as file:
        for _ in range(seconds * 20):
            file.write(bytes(32 << 10))
            time.sleep(0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--ignore-term", action="store_true")
    parser.add_argument("--realtime", action="store_true")
    parser.add_argument("--download", type=int, metavar="SECONDS")
    parser.add_argument("--front", metavar="URL")
    parser.add_argument("--log-when-ready", nargs="+", default=(), metavar="LINE")
    parser.add_argument("--rpc", default="")
    args, _ = parser.parse_known_args()
    workers += [socket.create_connection(address.split(":")) for address in args.rpc.split(",") if address]
    if args.ignore_term:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if args.download:
        download(args.download)
    app = web.Application()
    answers = web.post("/{path:.*}", front) if args.front else web.post("/v1/chat/completions", chat)
    app.add_routes([web.get("/health", health), web.post("/v1/streams/lookup", no_streams), answers])
    if args.realtime:
        Path("slots_asked").touch()
        app.add_routes([web.get("/v1/realtime", realtime), web.get("/slots", slot_that_waits_for_audio)])
    web.run_app(app, host="127.0.0.1", port=args.port, handle_signals=False, handler_cancellation=True, print=None)
