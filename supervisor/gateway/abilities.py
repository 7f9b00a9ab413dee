"""Whether a running llama-server would go on from a half-written answer.

Flags, variables, templates and scripts all have a say in that, so the server itself is asked, once for each run.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from supervisor.gateway.apis.usage import Json
from supervisor.gateway.source import BrokenReplyError
from supervisor.gateway.transcript import Transcript
from supervisor.host.upstream import dig
from supervisor.runtime.run import Run

A_QUESTION = {"role": "user", "content": "a"}
AN_ANSWER = {"role": "assistant", "content": "b"}
_DEFAULT_GRAMMAR = "generation_settings/grammar"
_MARK = "[end of the answer so far]"


@dataclass(frozen=True)
class Abilities:
    never_continues: str | None = None
    """Why it would begin any answer again."""
    prefills: bool = False
    """It goes on from a last message of the assistant's."""
    prefills_reasoning: bool = False
    knows_continue_final_message: bool = False
    """Such a build also goes on after reasoning, and with tools on offer."""

    def obstacle(self, sent: Transcript, *, is_chat: bool, has_tools: bool) -> str | None:
        if self.never_continues or not is_chat:
            return self.never_continues
        if (sent.thinking or has_tools) and not self.knows_continue_final_message:
            return "this build of llama.cpp cannot continue an answer with reasoning or tools"
        if not self.prefills:
            return "the server has assistant prefill turned off"
        return None if sent.answer or self.prefills_reasoning else "its chat template cannot continue inside reasoning"


_known: WeakKeyDictionary[Run, Abilities] = WeakKeyDictionary()


async def abilities_of(run: Run) -> Abilities:
    """Call it with a slot at hand, which the question about a script's grammar takes. Raises BrokenReplyError."""
    if not run.capabilities.continues_answers:
        return Abilities("only llama-server can continue an answer")
    if run not in _known:
        _known[run] = await _find_out(run)
    return _known[run]


async def _find_out(run: Run) -> Abilities:
    async def ends_in_mark(answer: Json) -> bool:
        return (await rendered(run, A_QUESTION, AN_ANSWER | answer)).endswith(_MARK)

    if (has_grammar := run.capabilities.has_own_grammar) is None:
        status, reply = await ask(
            run, "/completion", {"prompt": "a", "n_predict": 1, "response_fields": [_DEFAULT_GRAMMAR]}
        )
        if status != 200:
            return Abilities(f"the server answered /completion with HTTP {status}")
        has_grammar = bool(dig(reply, _DEFAULT_GRAMMAR))
    if has_grammar:
        return Abilities("the server has a grammar of its own")
    messages = [A_QUESTION, AN_ANSWER]
    contradiction = {"messages": messages, "continue_final_message": True, "add_generation_prompt": True}
    return Abilities(
        prefills=await ends_in_mark({"content": _MARK}),
        prefills_reasoning=await ends_in_mark({"content": "", "reasoning_content": _MARK}),
        knows_continue_final_message="continue_final_message" in str(await ask(run, "/apply-template", contradiction)),
    )


async def rendered(run: Run, *messages: Json) -> str:
    """The prompt that the chat template makes of them; empty if it refuses them."""
    _, reply = await ask(run, "/apply-template", {"messages": messages})
    return str(dig(reply, "prompt") or "")


async def ask(run: Run, path: str, body: Json) -> tuple[int, Any]:
    status, reply = await run.upstream.ask(path, body)
    if status == 0:
        raise BrokenReplyError(f"the server did not answer {path}")
    return status, reply
