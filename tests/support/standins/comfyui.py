"""Answers like ComfyUI 0.3.64, with its memory on the simulated GPU.

A job is one node of class "Lab". Its inputs are `seconds`, `until` (a file to wait for) and `oom`.
"""

import argparse
import asyncio
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from tests.support.simgpu import first_visible_card, take

CONTEXT_MIB, MODELS_MIB = 20, 180


def hold(mib):
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        take(mib, first_visible_card())


def log(line):
    print(line, file=sys.stderr, flush=True)


@web.middleware
async def same_origin_only(request, handler):
    origin = urlsplit(request.headers.get("Origin", "")).netloc
    if origin and request.url.host in ("127.0.0.1", "localhost") and origin != request.host:
        return web.Response(status=403)
    return await handler(request)


class Comfy:
    def __init__(self, free):
        self.on_free, self.frees = free, 0
        self.sockets, self.history = {}, {}
        self.remaining, self.turn, self.jobs = 0, asyncio.Lock(), []

    def routes(self):
        return [
            web.get("/prompt", self.count),
            web.post("/prompt", self.submit),
            web.get("/history/{id}", self.result),
            web.post("/free", self.free),
            web.get("/ws", self.socket),
        ]

    def queue_info(self):
        return {"exec_info": {"queue_remaining": self.remaining}}

    async def tell(self, kind, data, *clients):
        for socket in filter(None, map(self.sockets.get, clients)):
            with suppress(ConnectionError):
                await socket.send_json({"type": kind, "data": data})

    async def page(self, request):
        return web.Response(text="<!doctype html><title>ComfyUI</title>", content_type="text/html")

    async def count(self, request):
        return web.json_response(self.queue_info())

    async def result(self, request):
        job = request.match_info["id"]
        return web.json_response({job: self.history[job]} if job in self.history else {})

    async def socket(self, request):
        socket, client = web.WebSocketResponse(), request.query.get("clientId", uuid.uuid4().hex)
        await socket.prepare(request)
        self.sockets[client] = socket
        await self.tell("status", {"status": self.queue_info(), "sid": client}, client)
        async for _ in socket:
            pass
        return socket

    async def submit(self, request):
        log("got prompt")
        body = await request.json()
        if "prompt" not in body:
            error = {"type": "no_prompt", "message": "No prompt provided", "details": "No prompt provided"}
            return web.json_response({"error": error | {"extra_info": {}}, "node_errors": {}}, status=400)
        job, number = str(uuid.uuid4()), len(self.jobs)
        self.remaining += 1
        self.jobs.append(asyncio.create_task(self.render(job, body.get("client_id"), **body["prompt"]["1"]["inputs"])))
        return web.json_response({"prompt_id": job, "number": number, "node_errors": {}})

    async def render(self, job, client, seconds=0.0, until="/", oom=False):
        await self.tell("status", {"status": self.queue_info()}, *self.sockets)
        async with self.turn:
            await self.tell("execution_start", {"prompt_id": job}, client)
            hold(CONTEXT_MIB + MODELS_MIB)
            await asyncio.sleep(seconds)
            while not Path(until).exists():  # noqa: ASYNC240
                await asyncio.sleep(0.02)
            if oom:
                log("!!! Exception during processing !!! CUDA out of memory. Tried to allocate 2.00 GiB")
                log("Got an OOM, unloading all loaded models.")
                hold(CONTEXT_MIB)
            await self.tell("execution_error" if oom else "execution_success", {"prompt_id": job}, client)
            self.history[job] = {"status": {"status_str": "error" if oom else "success", "completed": not oom}}
            self.remaining -= 1
            await self.tell("status", {"status": self.queue_info()}, *self.sockets)
            await self.tell("executing", {"node": None, "prompt_id": job}, client)
            log(f"Prompt executed in {seconds:.2f} seconds")

    async def free(self, request):
        flags = await request.json()
        self.frees += 1
        if self.on_free == "hangs":
            await asyncio.Event().wait()
        heard = self.on_free == "works" or (self.on_free == "unheard-once" and self.frees > 1)
        if heard and (flags.get("unload_models") or flags.get("free_memory")):
            self.jobs.append(asyncio.create_task(self.unload()))
        return web.Response()

    async def unload(self):
        async with self.turn:
            hold(CONTEXT_MIB)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--free", choices=("works", "unheard-once", "never", "hangs"), default="works")
    parser.add_argument("--cuda-device")
    parser.add_argument("--default-device")
    args = parser.parse_args()
    if chosen := args.cuda_device or args.default_device:
        os.environ["CUDA_VISIBLE_DEVICES"] = chosen
    hold(CONTEXT_MIB)
    comfy, app = Comfy(args.free), web.Application(middlewares=[same_origin_only])
    app.add_routes([web.get("/", comfy.page), *comfy.routes()])
    app.add_routes(web.route(route.method, f"/api{route.path}", route.handler) for route in comfy.routes())
    log(f"To see the GUI go to: http://127.0.0.1:{args.port}")
    web.run_app(app, host="127.0.0.1", port=args.port, handle_signals=False, print=None)
