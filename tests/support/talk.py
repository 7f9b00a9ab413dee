"""A conversation in any of the text APIs, which tells how much of each prompt the server took from its cache."""

import json
import random

from tests.support.daemon import wait_for
from tests.support.models.tiny import WORDS

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RAW = ("/v1/completions", "/completion")
NUMBERED_WORDS = [f"w{number}" for number in range(1000)]
"""Those of the hybrid model."""


def words(seed, count, vocabulary=WORDS):
    return " ".join(random.Random(seed).choices(vocabulary, k=count))


class Talk:
    """They all open with the same system prompt, as an agent's do."""

    def __init__(self, daemon, topic=0, length=1700, unit="m", route=CHAT, vocabulary=WORDS, system_length=300):
        self.daemon, self.unit, self.route, self.vocabulary = daemon, unit, route, vocabulary
        self.system = words("system", system_length, vocabulary)
        self.messages = [{"role": "user", "content": words(topic, length, vocabulary)}]
        self.headers = {}

    def body(self, **fields):
        system = {"role": "system", "content": self.system}
        prompt = {
            CHAT: {"messages": [system, *self.messages]},
            MESSAGES: {"system": self.system, "messages": self.messages},
            RESPONSES: {"input": [{"type": "message"} | each for each in (system, *self.messages)]},
        }.get(self.route, {"prompt": " ".join(each["content"].strip() for each in (system, *self.messages))})
        return {"model": self.unit, "max_tokens": 8, "temperature": 0} | prompt | fields

    def ask(self, **fields):
        """Returns the answer, and the share of the prompt that came from the cache."""
        reply = self.daemon.post(self.route, self.body(**fields), self.headers)
        assert reply.status == 200, reply.body
        return _text_and_share(reply.json)

    def turn(self, more=1, **fields):
        """Returns only the share."""
        answer, share = self.ask(**fields)
        question = words(len(self.messages), more, self.vocabulary)
        self.messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
        return share


def _text_and_share(reply):
    match reply:
        case {"choices": [choice], "usage": usage, "timings": timings}:
            return choice.get("text") or choice["message"]["content"], timings["cache_n"] / usage["prompt_tokens"]
        case {"content": [block], "usage": {"cache_read_input_tokens": cached, "input_tokens": read}}:
            return block["text"], cached / (cached + read)
        case {"output": [item], "usage": usage}:
            return item["content"][0]["text"], usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]
    return reply["content"], reply["timings"]["cache_n"] / reply["tokens_evaluated"]


def committed_files(folder):
    """Waits until there are saved caches, and the manifests list exactly those."""

    def files():
        listed = {
            each["file"] for file in folder.rglob("manifest.json") for each in json.loads(file.read_text())["saved"]
        }
        present = list(folder.rglob("*.kv"))
        return listed == {file.name for file in present} and present

    return wait_for(files)
