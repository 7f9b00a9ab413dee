"""What builds such as b5649 need done differently, shown with the pinned one."""

import json
import shlex
from types import SimpleNamespace

import anyio
import pytest

from supervisor.engines.base import Continues
from supervisor.gateway.continuation import Continuation
from supervisor.gateway.dialects import Completions
from supervisor.gateway.transcript import Said
from tests.engines.test_warm_swap import Conversation
from tests.support import tools
from tests.support.daemon import llama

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
    talk = Conversation(daemon, length=600)
    talk.turn()
    daemon.act("m", "sleep")
    assert talk.turn() > 0.95
    assert daemon.get("/upstream/m/slots").status == 403


@pytest.mark.parametrize(("server", "prompt"), [(Continues.PLAIN_TEXT, "one two"), (Continues.ANY_TEXT, ["one", 7])])
def test_an_older_build_is_given_the_answer_so_far_as_text(server, prompt):
    async def tokenize(*_):
        return 200, {"tokens": [7]}

    call = SimpleNamespace(body=b'{"prompt": "one"}', dialect=Completions())
    run = SimpleNamespace(
        upstream=SimpleNamespace(ask=tokenize), engine=SimpleNamespace(continues=server, answer_limit=None)
    )
    continuation = Continuation(call, Said(answer=bytearray(b" two")))
    assert json.loads(anyio.run(continuation.body, run))["prompt"] == prompt
