"""llama-server's own completion API."""

from supervisor.gateway.apis.base import Api, Delta, ReplyBuilder, Rewrite, StreamEvent, encode_event, extend
from supervisor.gateway.apis.openai import Completions, CompletionSeam
from supervisor.gateway.apis.usage import Json, Usage
from supervisor.gateway.json_parts import opened
from supervisor.host.upstream import dig

_STOP_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}


class NativeBuilder(ReplyBuilder):
    def __init__(self, model: str) -> None:
        self._model = model
        self._replies: dict[int, Json] = {}

    def add(self, event: Json) -> None:
        extend(self._replies.setdefault(event.get("index", 0), {}), event)

    def ending(self, prompt_tokens: int, answer_tokens: int) -> list[StreamEvent]:
        last = {"content": "", "stop": True, "stop_type": "limit", "model": self._model}
        last |= {"tokens_predicted": answer_tokens, "tokens_evaluated": prompt_tokens}
        unfinished = [index for index, reply in self._replies.items() if not reply.get("stop")] or [0]
        return [encode_event({"index": index} | last) for index in unfinished]

    def whole(self) -> Json | list[Json]:
        replies = [self._replies[index] for index in sorted(self._replies)]
        return replies[0] if len(replies) == 1 else replies


class NativeCompletion(Api):
    builder = NativeBuilder
    limit_keys = ("n_predict", "max_completion_tokens", "max_tokens")
    prompt_parts = ("input_extra", "input_prefix", "prompt", "input_suffix")
    batch_keys = ("prompt",)
    prompt_key = "prompt"
    seam = CompletionSeam

    def ask_for_stream(self, request: Json) -> Rewrite:
        """In a stream the server would apply `response_fields` to the last event only."""
        paths, request["stream"] = opened(request.pop("response_fields", None)), True

        def select_fields(reply: object) -> object:
            if not (isinstance(paths, list) and paths and isinstance(reply, dict)):
                return reply
            return {path: value for path in map(str, paths) if (value := dig(reply, *path.split("/"))) is not None}

        return select_fields

    def read(self, event: Json) -> Delta:
        """`response_fields` can take `stop` out of the last event, but out of no other."""
        if "choices" in event:  # other servers have OpenAI's API at /completions
            return Completions().read(event)
        text, index, stop = event.get("content") or "", event.get("index") or 0, event.get("stop")
        return Delta(text, index=index, has_stop_reason=stop is True, is_last=stop is not False)

    def read_usage(self, document: Json, usage: Usage) -> None:
        usage.absorb(document, _STOP_REASONS.get(document.get("stop_type", "")))


ROUTES: dict[str, Api] = dict.fromkeys(("/completion", "/completions", "/infill"), NativeCompletion())
