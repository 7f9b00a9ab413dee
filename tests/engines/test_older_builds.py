"""What builds such as b5649 need done differently, shown with the pinned one."""

import json
import shlex
from types import SimpleNamespace

import anyio
import pytest

from supervisor.engines.plan import Capabilities
from supervisor.gateway.abilities import Abilities
from supervisor.gateway.apis.openai import Completions
from supervisor.gateway.continuation import Continuation
from supervisor.gateway.transcript import Transcript
from tests.support import tools
from tests.support.daemon import llama
from tests.support.talk import Talk

OLD_HELP = """\
--host HOST           ip address to listen, or a UNIX socket if it ends with .sock
--slots               enable slots monitoring endpoint (default: disabled)
--slot-save-path PATH path to save slot kv cache
"""


def hidden_by_the_build(folder):
    program = folder / "llama-server"
    program.write_text(
        f'#!/bin/sh\n[ "$1" = --help ] && exec echo {shlex.quote(OLD_HELP)}\n'
        f'LLAMA_ARG_ENDPOINT_SLOTS=0 exec {shlex.quote(str(tools.llama_server()))} "$@"\n'
    )
    program.chmod(0o755)
    return {"command": [str(program), *shlex.split(llama())[1:]]}


def hidden_by_a_variable(_):
    return {"command": llama(), "env": {"LLAMA_ARG_ENDPOINT_SLOTS": "0"}}


@pytest.mark.parametrize("unit", [hidden_by_the_build, hidden_by_a_variable])
def test_hidden_slots_are_saved_and_stay_hidden_from_clients(serve, tmp_path, unit):
    daemon = serve({"m": unit(tmp_path)})
    talk = Talk(daemon, length=600)
    talk.turn()
    daemon.act("m", "sleep")
    assert talk.turn() > 0.95
    assert daemon.get("/upstream/m/slots").status == 403


@pytest.mark.parametrize(("is_recent", "prompt"), [(False, "one two"), (True, ["one", *b" two"])])
def test_an_older_build_is_given_the_answer_so_far_as_text(is_recent, prompt):
    async def ask(path, body):
        if path == "/tokenize":
            return 200, {"tokens": list(b"one two" if isinstance(body["content"], list) else body["content"].encode())}
        return 200, {"content": bytes(body["tokens"]).decode()}

    run = SimpleNamespace(upstream=SimpleNamespace(ask=ask), capabilities=Capabilities())
    sent, abilities = Transcript(answer=bytearray(b" two")), Abilities(knows_continue_final_message=is_recent)
    pieces, _ = anyio.run(Continuation(Completions(), {"prompt": "one"}, sent, run, abilities).request_for_the_rest)
    assert json.loads(b"".join(pieces))["prompt"] == prompt
