"""Has a restarted llama-server go on with a streamed answer, and hides the seam."""

from typing import Any

import msgspec

from supervisor.engines.base import Continues
from supervisor.gateway.call import Call
from supervisor.gateway.dialects import Chat, limit_in
from supervisor.gateway.transcript import Said
from supervisor.gateway.usage import Json, first_choice
from supervisor.host.upstream import dig
from supervisor.runtime.run import Run

_START_OVER = ("grammar", "json_schema", "echo", "input_suffix", "input_prefix", "t_max_predict_ms")
"""A grammar would begin again at its root."""


class Continuation:
    def __init__(self, call: Call, said: Said) -> None:
        self._request: Json = msgspec.json.decode(call.body)
        self._is_chat = isinstance(call.dialect, Chat)
        self._can_continue = bool(call.dialect and call.dialect.can_continue)
        self._limit_keys = call.dialect.limit_keys if call.dialect else ()
        self._said = said
        self._identity: Json = {key: said.latest[key] for key in ("id", "created") if key in said.latest}
        self._in_prompt = 0
        """Tokens of the answer that the new prompt holds."""
        self._generated = 0
        self._is_spent = False
        """The limit on tokens is reached. Only the server knows the usage, and it makes one token at the least."""

    def is_safe(self, server: Continues) -> bool:
        request, said = self._request, self._said
        if server is Continues.NEVER or not (self._can_continue and said.is_all_text and said.answer):
            return False
        if any(request.get(key) for key in _START_OVER) or (request.get("n") or request.get("n_cmpl") or 1) != 1:
            return False
        if dig(request, "response_format", "type") not in (None, "text"):
            return False
        if not self._is_chat:
            return _is_one_prompt(request.get("prompt"))
        last = request["messages"][-1]
        if request.get("tool_choice") not in (None, "auto", "none"):
            return False
        if last.get("role") == "assistant" and not isinstance(last.get("content"), str):
            return False
        return server is Continues.ANY_TEXT or not (said.thinking or request.get("tools"))

    async def body(self, run: Run) -> bytes:
        """The request for the rest."""
        request, answer, thinking = dict(self._request), self._said.answer.decode(), self._said.thinking.decode()
        tokens = await _tokens(run, answer)
        self._in_prompt = len(tokens)
        if self._is_chat:
            request["messages"] = _with_answer(request["messages"], answer, thinking)
        elif not isinstance(prompt := request["prompt"], str):
            request["prompt"] = [*prompt, *tokens]
        else:
            # Apart, the prompt keeps its own tokens. An older build may take only text.
            request["prompt"] = [prompt, *tokens] if run.engine.continues is Continues.ANY_TEXT else prompt + answer
        if thinking:  # the tags around it were generated too, and only the template knows them
            self._in_prompt = await _prompt_length(run, request) - await _prompt_length(run, self._request)

        pieces = self._said.pieces
        # An event is one token, unless the server held part of a character, or what might have been a stop string.
        is_exact = answer.isascii() and not (request.get("stop") or thinking)
        counted = pieces if is_exact else max(pieces, self._in_prompt)
        self._generated = self._said.latest.get("tokens_predicted") or counted
        asked = next((limit_in(request, key) for key in self._limit_keys if request.get(key) is not None), None)
        if (limit := run.engine.answer_limit if asked is None else asked) is not None:
            self._is_spent = limit <= self._generated
            self._generated = min(self._generated, limit - 1)
            request["n_predict"] = limit - self._generated
        return msgspec.json.encode(request)

    def mend(self, event: Json) -> Json | None:
        choice = first_choice(event)
        delta = choice.get("delta") or {}
        if self._is_spent:
            _take_back_token(event, choice, delta)
        if delta.pop("role", None) and not any(delta.values()) and not choice.get("finish_reason"):
            return None
        event.update(self._identity)
        if "tokens_predicted" in event:
            event["tokens_predicted"] += self._generated
            event["tokens_evaluated"] -= self._in_prompt
        if usage := event.get("usage"):
            usage["prompt_tokens"] -= self._in_prompt
            usage["completion_tokens"] += self._generated
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
            if details := usage.get("prompt_tokens_details"):
                details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
        if timings := event.get("timings"):
            prompt = timings["prompt_n"] + timings.get("cache_n", 0) - self._in_prompt
            cached = min(timings.get("cache_n", 0), prompt)
            predicted = timings["predicted_n"] + self._generated
            predicted_ms = timings["predicted_ms"] * predicted / max(timings["predicted_n"], 1)
            timings.update(cache_n=cached, prompt_n=prompt - cached, predicted_n=predicted, predicted_ms=predicted_ms)
        return event


async def _tokens(run: Run, text: str) -> list[int]:
    return list((await _ask(run, "/tokenize", {"content": text}))["tokens"])


async def _prompt_length(run: Run, chat: Json) -> int:
    return len(await _tokens(run, (await _ask(run, "/apply-template", chat))["prompt"]))


async def _ask(run: Run, path: str, body: Json) -> Any:
    status, reply = await run.upstream.ask(path, body)
    if status != 200:
        raise ConnectionResetError(f"the server did not answer {path} for the answer so far")
    return reply


def _take_back_token(event: Json, choice: Json, delta: Json) -> None:
    delta.clear()
    blanks: Json = {"content": "", "text": "", "tokens": [], "logprobs": None, "completion_probabilities": []}
    for part in (event, choice):
        part.update({key: blank for key, blank in blanks.items() if key in part})
    if choice.get("finish_reason"):
        choice["finish_reason"] = "length"
    if event.get("stop"):
        event.update(stop_type="limit", stopping_word="")


def _is_one_prompt(prompt: object) -> bool:
    """A list is one prompt if there is a token id in it, and otherwise several."""
    return isinstance(prompt, str) or (isinstance(prompt, list) and any(isinstance(part, int) for part in prompt))


def _with_answer(messages: list[Json], answer: str, thinking: str) -> list[Json]:
    *earlier, last = messages
    if last.get("role") != "assistant":
        earlier, last = messages, {"role": "assistant", "content": ""}
    last = last | {"content": last["content"] + answer}
    return [*earlier, last | {"reasoning_content": thinking} if thinking else last]
