"""Answers like ComfyUI 0.3.64 with its Manager, and with the /api/jobs of later releases. It has
its memory on the simulated GPU, and what outlives its process in `--folder`. It does not start while "hold" is there.

A job is one node of class "Lab". Its inputs are `seconds`, `until` (a file to wait for), `oom`, `image`, which is saved
as the `kind` "output" or "temp", and `frames`, the number of large images that it sends over the WebSocket.
"""

import argparse
import asyncio
import math
import os
import sys
import time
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
    is_foreign = origin and request.url.host in ("127.0.0.1", "localhost") and origin != request.host
    if is_foreign or request.headers.get("Sec-Fetch-Site") == "cross-site":
        return web.Response(status=403)
    return await handler(request)


class Comfy:
    def __init__(self, free, folder):
        self.on_free, self.frees, self.folder = free, 0, folder
        self.sockets, self.history, self.previews = {}, {}, {}
        self.remaining, self.turn, self.jobs = 0, asyncio.Lock(), []

    def routes(self):
        return [
            web.get("/prompt", self.count),
            web.post("/prompt", self.submit),
            web.get("/history", self.results),
            web.get("/history/{id}", self.result),
            web.post("/history", self.forget),
            web.get("/view", self.view),
            web.get("/object_info", self.nodes),
            web.get("/system_stats", self.stats),
            web.post("/userdata/{file}", self.save),
            web.route("*", "/manager/reboot", self.reboot),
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

    async def results(self, request):
        jobs, offset = list(self.history.items()), int(request.query.get("offset", -1))
        count = int(request.query.get("max_items", len(jobs)))
        return web.json_response(dict(jobs[offset:][:count] if offset >= 0 else jobs[-count:]))

    async def forget(self, request):
        asked = await request.json()
        for job in list(self.history) if asked.get("clear") else asked.get("delete", []):
            self.history.pop(job, None)
        return web.Response()

    def summary(self, job):
        entry = self.history[job]
        status = "completed" if entry["status"]["completed"] else "failed"
        return {"id": job, "status": status, "create_time": entry["prompt"][3]["create_time"]}

    async def list_jobs(self, request):
        wanted = request.query.get("status") or "completed,failed"
        jobs = [each for each in map(self.summary, reversed(self.history)) if each["status"] in wanted]
        return web.json_response({"jobs": jobs, "pagination": {"total": len(jobs)}})

    async def show_job(self, request):
        if (job := request.match_info["id"]) not in self.history:
            return web.json_response({"error": "Job not found"}, status=404)
        return web.json_response(self.summary(job) | {"outputs": self.history[job]["outputs"]})

    async def view(self, request):
        name, headers = request.query["filename"], {"Content-Type": "image/png"}
        if request.query.get("type", "output") == "output":
            return web.FileResponse(self.folder / name, headers=headers)
        return (
            web.Response(body=self.previews[name], headers=headers)
            if name in self.previews
            else web.Response(status=404)
        )

    async def nodes(self, request):
        return web.json_response({"Lab": {"output_node": True}})

    async def stats(self, request):
        return web.json_response({"system": {"comfyui_version": "0.3.64"}, "devices": []})

    async def save(self, request):
        (self.folder / request.match_info["file"]).write_bytes(await request.read())
        return web.json_response(request.match_info["file"])

    async def reboot(self, request):
        print("\nRestarting... [Legacy Mode]\n\n", flush=True)
        os.execv(sys.executable, sys.orig_argv)

    def write(self, image, kind):
        name = f"{uuid.uuid4().hex} é.png"
        if kind == "temp":
            self.previews[name] = image.encode()
        else:
            (self.folder / name).write_text(image)
        return {"1": {"images": [{"filename": name, "subfolder": "", "type": kind}]}}

    async def socket(self, request):
        socket, client = web.WebSocketResponse(), request.query.get("clientId", uuid.uuid4().hex)
        await socket.prepare(request)
        self.sockets[client] = socket
        await self.tell("status", {"status": self.queue_info(), "sid": client}, client)
        async for message in socket:
            if message.json()["type"] == "feature_flags":
                await self.tell("feature_flags", {"supports_preview_metadata": True}, client)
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

    async def render(self, job, client, seconds=0.0, until="/", oom=False, image="", kind="output", frames=0):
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
            self.history[job] = {
                "prompt": [0, job, {"1": {"is_changed": [math.nan]}}, {"create_time": time.time_ns()}, ["1"]],
                "outputs": self.write(image, kind) if image else {},
                "status": {"status_str": "error" if oom else "success", "completed": not oom},
            }
            self.remaining -= 1
            await self.tell("status", {"status": self.queue_info()}, *self.sockets)
            log(f"Prompt executed in {seconds:.2f} seconds")
            for _ in range(frames):  # its messages have a queue of their own
                await self.sockets[client].send_bytes(bytes(1 << 20))
            await self.tell("executing", {"node": None, "prompt_id": job}, client)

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
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--cuda-device")
    parser.add_argument("--default-device")
    args = parser.parse_args()
    if chosen := args.cuda_device or args.default_device:
        os.environ["CUDA_VISIBLE_DEVICES"] = chosen
    hold(CONTEXT_MIB)
    while args.folder and (args.folder / "hold").exists():
        time.sleep(0.02)
    comfy, app = Comfy(args.free, args.folder), web.Application(middlewares=[same_origin_only])
    app.add_routes([web.get("/", comfy.page), *comfy.routes()])
    app.add_routes(web.route(route.method, f"/api{route.path}", route.handler) for route in comfy.routes())
    app.add_routes([web.get("/api/jobs", comfy.list_jobs), web.get("/api/jobs/{id}", comfy.show_job)])
    log(f"To see the GUI go to: http://127.0.0.1:{args.port}")
    web.run_app(app, host="127.0.0.1", port=args.port, handle_signals=False, print=None)
