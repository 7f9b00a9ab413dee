"""Has a restarted llama-server go on with a streamed answer, so that the client sees one unbroken stream."""

from typing import Any

import msgspec
from aiohttp import Payload

from supervisor.gateway.apis.base import ODD_SHAPE, Api, limit_in
from supervisor.gateway.apis.openai import first_choice
from supervisor.gateway.apis.usage import Json
from supervisor.gateway.json_parts import encoded, opened
from supervisor.gateway.outgoing import sendable
from supervisor.gateway.request import ClientRequest
from supervisor.gateway.source import BrokenReplyError
from supervisor.gateway.transcript import Transcript
from supervisor.host.upstream import dig
from supervisor.runtime.run import Run

_UNCONTINUABLE_KEYS = ("grammar", "json_schema", "echo", "input_suffix", "input_prefix", "t_max_predict_ms")
"""What these ask for would begin again from its start."""
_DEFAULT_GRAMMAR = "generation_settings/grammar"
_MARK = "[end of the answer so far]"


class CannotContinueError(Exception):
    """The running server has shown that it would not go on from the answer so far."""


def why_not_continuable(request: ClientRequest, sent: Transcript, run: Run) -> str | None:
    """What the request and the answer so far show, before there is a new server to ask."""
    if not (request.api and request.api.prompt_key and run.capabilities.continues_answers):
        return "only llama-server's chat and completion routes can continue an answer"
    if not (sent.is_all_text and sent.answer):
        return "it stopped inside reasoning or a tool call"
    fields = request.fields()
    prompt = opened(fields.get(request.api.prompt_key))
    is_one_prompt = isinstance(prompt, str | list) and request.head.prompts == 1
    obstacles = {key: bool(fields.get(key)) for key in _UNCONTINUABLE_KEYS} | {
        "several answers": (fields.get("n") or fields.get("n_cmpl") or 1) != 1,
        "response_format": dig(opened(fields.get("response_format")), "type") not in (None, "text"),
        "tool_choice": fields.get("tool_choice") not in (None, "auto", "none"),
        "a prompt in parts": not (_can_prefill(prompt) if request.api.prompt_key == "messages" else is_one_prompt),
    }
    return next((f"the request has {obstacle}" for obstacle, is_there in obstacles.items() if is_there), None)


class Continuation:
    """Flags, variables and scripts can all change what a server does with a prompt, so the server itself is asked."""

    def __init__(self, api: Api, request: Json, sent: Transcript, run: Run) -> None:
        self._api, self._sent, self._run = api, sent, run
        # The prompt has fitted a context, so only its media can be large, and those lie deeper.
        self._request = {key: opened(value) if key == api.prompt_key else value for key, value in request.items()}
        self._identity: Json = {key: sent.last_output[key] for key in ("id", "created") if key in sent.last_output}
        self._added_to_prompt = self._generated = 0
        self._is_at_limit = False
        """No token is left. The server is still asked for one, because only it knows the usage."""

    async def request_for_the_rest(self) -> bytes | Payload:
        request, sent = dict(self._request), self._sent
        probe = {"prompt": "a", "n_predict": 1, "response_fields": [_DEFAULT_GRAMMAR]}
        if dig(await self._ask("/completion", probe), _DEFAULT_GRAMMAR):
            raise CannotContinueError("the server has a grammar of its own")
        answer, thinking = sent.answer.decode(), sent.thinking.decode()
        if self._api.prompt_key == "messages":
            request["messages"] = await self._messages_with(answer, thinking)
        else:
            request["prompt"] = await self._prompt_with(answer)
        self._added_to_prompt = await self._prompt_length(request) - await self._prompt_length(self._request)

        # An event is one token, unless the server held part of a character, or what might have been a stop string.
        is_exact = answer.isascii() and not (request.get("stop") or thinking)
        counted = sent.deltas if is_exact else max(sent.deltas, self._added_to_prompt)
        self._generated = sent.last_output.get("tokens_predicted") or counted
        asked = next((limit_in(request, key) for key in self._api.limit_keys if request.get(key) is not None), None)
        if (limit := self._run.capabilities.answer_limit if asked is None else asked) is not None:
            self._is_at_limit = limit <= self._generated
            self._generated = min(self._generated, limit - 1)
            request["n_predict"] = limit - self._generated
        return sendable(encoded(request))

    def rewrite(self, event: Json) -> Json | None:
        """Makes an event of the new stream read as one of the old."""
        choice = first_choice(event)
        delta = choice.get("delta") or {}
        if self._is_at_limit:
            _remove_token(event, choice, delta)
        if delta.pop("role", None) and not any(delta.values()) and not choice.get("finish_reason"):
            return None
        event.update(self._identity)
        if "tokens_predicted" in event:
            event["tokens_predicted"] += self._generated
            event["tokens_evaluated"] -= self._added_to_prompt
        if usage := event.get("usage"):
            usage["prompt_tokens"] -= self._added_to_prompt
            usage["completion_tokens"] += self._generated
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        if timings := event.get("timings"):
            prompt = timings["prompt_n"] + timings.get("cache_n", 0) - self._added_to_prompt
            cached = min(timings.get("cache_n", 0), prompt)
            predicted = timings["predicted_n"] + self._generated
            predicted_ms = timings["predicted_ms"] * predicted / max(timings["predicted_n"], 1)
            timings.update(cache_n=cached, prompt_n=prompt - cached, predicted_n=predicted, predicted_ms=predicted_ms)
        return event

    async def _messages_with(self, answer: str, thinking: str) -> list[Json]:
        if (thinking or self._request.get("tools")) and not await self._knows_continue_final_message():
            raise CannotContinueError("this build of llama.cpp cannot continue an answer with reasoning or tools")
        marked = self._request | {"messages": _with_answer(self._request["messages"], answer + _MARK, thinking)}
        if not (await self._render(marked)).endswith(_MARK):
            raise CannotContinueError("the server has assistant prefill turned off")
        return _with_answer(self._request["messages"], answer, thinking)

    async def _prompt_with(self, answer: str) -> object:
        """As tokens where it can be, so that the prompt keeps its own. An older build may take only text."""
        prompt, tokens = self._request["prompt"], await self._answer_tokens(answer)
        if isinstance(prompt, str):
            return [prompt, *tokens] if tokens and await self._knows_continue_final_message() else prompt + answer
        if not tokens:
            raise CannotContinueError("the tokenizer does not give the answer so far back unchanged")
        return [*prompt, *tokens]

    async def _answer_tokens(self, answer: str) -> list[int]:
        """A SentencePiece tokenizer puts a space before any text. Then a line break goes first, to take that space."""
        for lead in ("", "\n"):
            tokens = (await self._tokenize(lead + answer))[len(await self._tokenize(lead)) :]
            if (await self._ask("/detokenize", {"tokens": tokens}))["content"] == answer:
                return tokens
        return []

    async def _knows_continue_final_message(self) -> bool:
        """Builds that know `continue_final_message` refuse this. They also continue after reasoning and with tools."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        contradiction = {"messages": messages, "continue_final_message": True, "add_generation_prompt": True}
        return "continue_final_message" in str(await self._ask("/apply-template", contradiction, may_refuse=True))

    async def _prompt_length(self, request: Json) -> int:
        prompt = await self._render(request) if self._api.prompt_key == "messages" else request["prompt"]
        return len(await self._tokenize(prompt))

    async def _render(self, request: Json) -> str:
        """Not through `_ask`, which would copy the request's media."""
        headers, body = {"Content-Type": "application/json"}, sendable(encoded(request))
        async with await self._run.upstream.send("POST", "/apply-template", headers, body) as reply:
            content = await reply.read()
        try:
            return str(msgspec.json.decode(content)["prompt"])
        except ODD_SHAPE:
            raise CannotContinueError(f"the server answered /apply-template with HTTP {reply.status}") from None

    async def _tokenize(self, content: object) -> list[int]:
        return list((await self._ask("/tokenize", {"content": content}))["tokens"])

    async def _ask(self, path: str, body: Json, *, may_refuse: bool = False) -> Any:
        status, reply = await self._run.upstream.ask(path, body)
        if status == 0:
            raise BrokenReplyError(f"the server did not answer {path}")
        if not (may_refuse or (status == 200 and reply)):
            raise CannotContinueError(f"the server answered {path} with HTTP {status}")
        return reply


def _remove_token(event: Json, choice: Json, delta: Json) -> None:
    delta.clear()
    blanks: Json = {"content": "", "text": "", "tokens": [], "logprobs": None, "completion_probabilities": []}
    for part in (event, choice):
        part.update({key: blank for key, blank in blanks.items() if key in part})
    if choice.get("finish_reason"):
        choice["finish_reason"] = "length"
    if event.get("stop"):
        event.update(stop_type="limit", stopping_word="")


def _can_prefill(messages: Any) -> bool:
    last = opened(messages[-1])
    return last.get("role") != "assistant" or isinstance(opened(last.get("content")), str)


def _with_answer(messages: list[Json], answer: str, thinking: str) -> list[Json]:
    earlier, last = messages[:-1], opened(messages[-1])
    if last.get("role") != "assistant":
        earlier, last = messages, {"role": "assistant", "content": ""}
    last = last | {"content": opened(last["content"]) + answer}
    return [*earlier, last | {"reasoning_content": thinking} if thinking else last]
