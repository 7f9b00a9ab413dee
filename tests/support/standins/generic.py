"""A speech and image server of no particular make. Usage: PORT NAME

It is healthy at /ready alone. With --too-large, it dies as PyTorch does unless it is also given --small.
"""

import argparse
import asyncio
import sys

from aiohttp import web

AUDIO = bytes(range(256)) * 64
TORCH_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. "
    "GPU 0 has a total capacity of 7.79 GiB of which 1.02 GiB is free."
)


def application(name):
    go_on = asyncio.Event()

    async def ready(request):
        return web.Response(status=204)

    async def proceed(request):
        go_on.set()
        return web.Response()

    async def speech(request):
        if not (await request.json()).get("stream_format"):
            return web.Response(body=AUDIO, content_type="audio/wav")
        response = web.StreamResponse(headers={"Content-Type": "audio/pcm"})
        await response.prepare(request)
        await response.write(AUDIO)
        await go_on.wait()
        await response.write(AUDIO)
        return response

    async def generations(request):
        body = await request.json()
        if not body.get("stream"):
            return web.json_response({"created": 0, "data": [{"revised_prompt": f"{name}: {body['prompt']}"}]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for stage in ("partial_image", "completed"):
            await response.write(f'event: image_generation.{stage}\ndata: {{"type": "{stage}"}}\n\n'.encode())
        return response

    async def edits(request):
        image = (await request.post())["image"].file.read()
        return web.json_response({"created": 0, "data": [{"revised_prompt": f"{name}: {len(image)} bytes"}]})

    app = web.Application()
    app.add_routes([web.get("/ready", ready), web.post("/proceed", proceed), web.post("/v1/audio/speech", speech)])
    app.add_routes([web.post("/v1/images/generations", generations), web.post("/v1/images/{how}", edits)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("name")
    parser.add_argument("--too-large", action="store_true")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if args.too_large and not args.small:
        sys.exit(TORCH_OOM)
    web.run_app(application(args.name), host="127.0.0.1", port=args.port, handle_signals=False, print=None)
