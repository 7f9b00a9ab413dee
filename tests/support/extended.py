"""The daemon with one more API and one more kind of server, to show that each takes only a class and a row."""

import json

from msgspec.structs import replace

from supervisor.cli import daemon
from supervisor.engines.base import Engine
from supervisor.engines.registry import ENGINES
from supervisor.gateway.apis import ROUTES
from supervisor.gateway.apis.openai import Chat


class JsonLines(Chat):
    """Takes {"model", "ask", "tokens", "stream"}, and answers with lines of {"text"} and then {"done"} or {"error"}."""

    stream_type = "application/x-ndjson"
    keep_alive = b"\n"

    def request_for_server(self, target, body):
        own = json.loads(body)
        chat = {"model": own["model"], "messages": [{"role": "user", "content": own["ask"]}], "stream": own["stream"]}
        return "/v1/chat/completions", json.dumps(chat | {"max_tokens": own["tokens"], "temperature": 0}).encode()

    def event_for_client(self, event):
        if error := event.data.get("error"):
            return b"%s\n" % json.dumps({"error": error["message"]}).encode()
        if event.delta.answer:
            return b"%s\n" % json.dumps({"text": event.delta.answer}).encode()
        return b'{"done": true}\n' if event.delta.is_last else b""

    def reply_for_client(self, body):
        return json.dumps({"text": json.loads(body)["choices"][0]["message"]["content"]}).encode()


class SpeechEngine(Engine):
    health = "/ready"

    def __init__(self, spec):
        super().__init__(spec)
        self.traits = replace(self.traits, gpus=())


if __name__ == "__main__":
    ROUTES["/lines"], ENGINES["speech"] = JsonLines(), SpeechEngine
    daemon.main()
