import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters

from supervisor.cli.mcp_tools import LONGEST_REPLY
from tests.runtime.test_sharing import BIG, SMALL, loaded, use
from tests.support.daemon import BIN, ROOT, llama, needs_program, wait_for

PAGE = (ROOT / "docs/agents.md").read_text()
LOOKING = {"status", "plan", "recent_events", "report", "advice"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def shown(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@asynccontextmanager
async def agent_of(daemon, *options):
    entry = json.loads(shown("json"))["mcpServers"]["gpu"]
    program = StdioServerParameters(
        command=str(BIN / entry["command"]), args=[*entry["args"], *options], env=daemon.env
    )
    async with Client(program) as agent:
        yield agent


async def call(agent, tool, **arguments):
    result = await agent.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert len(result.content[0].text) <= LONGEST_REPLY
    return json.loads(result.content[0].text)


async def refusal(agent, tool, **arguments):
    result = await agent.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


async def until(condition):
    return await anyio.to_thread.run_sync(wait_for, condition)


@pytest.mark.anyio
async def test_an_agent_reads_the_crashes_from_before_a_restart(serve):
    daemon = serve({"a": llama("--no-such-flag")})
    daemon.chat("a")
    daemon.stop()
    async with agent_of(daemon.start()) as agent:
        assert (await call(agent, "recent_events", types="crash"))["events"] == []
        (crash,) = (await call(agent, "recent_events", types="crash", since="yesterday"))["events"]
        assert crash["cause"] == "config_error"


@pytest.mark.anyio
async def test_an_agent_takes_the_card_and_gives_it_back_as_the_page_shows(serve, simgpu):
    daemon = serve({"chat": BIG}, simgpu(280))
    async with agent_of(daemon) as agent:
        assert (await call(agent, "swap", unit="chat"))["state"] == "ready"
        lease, states = {"id": ""}, []
        for line in shown("text").splitlines():
            tool, arguments = line.replace("ID", lease["id"]).split(" ", 1)
            lease = await call(agent, tool, **json.loads(arguments))
            states.append(lease["state"])
            assert not loaded(daemon)
            if lease["state"] == "granted":
                assert re.search("image job.*Call status", await refusal(agent, "swap", unit="chat"))
        assert states == ["granted", "granted", "ended"]
        use(daemon, "chat")
        await until(lambda: daemon.get("/control/report").json["requests"])
        assert (await call(agent, "report"))["requests"] == 1
        assert [unit["fits"] for unit in (await call(agent, "plan"))["units"]] == [True]
        assert (await call(agent, "advice")) == daemon.get("/control/advice").json
        assert (await call(agent, "sleep", unit="all"))["units"][0]["state"] == "asleep"
        assert "take a new one" in await refusal(agent, "renew_lease", lease_id=lease["id"])
        assert "the units are: chat" in await refusal(agent, "sleep", unit="no/body?")

        for _ in range(60):
            taken = daemon.post("/control/leases", {"note": "n" * 200}).json
            daemon.request("DELETE", f"/control/leases/{taken['id']}")
        recent = await call(agent, "recent_events", types="lease, reload", limit=120)
        assert len(recent["events"]) + recent["omitted"]["events"] == 120
        assert recent["events"][0] == daemon.events("lease")[-1]


@needs_program("jq")
def test_the_same_with_curl(serve, simgpu, tmp_path):
    daemon = serve({"chat": BIG}, simgpu(280))
    use(daemon, "chat")
    job = tmp_path / "render-image"
    job.write_text('#!/bin/sh\ncurl -fsS "$URL/control/status" | jq -r ".units[0].state, .leases[0].state" >> seen\n')
    job.chmod(0o755)
    subprocess.run(["sh", "-ec", shown("sh")], cwd=tmp_path, env=daemon.env | {"URL": daemon.url}, check=True)
    assert (tmp_path / "seen").read_text().split() == ["asleep", "granted"] * 2
    assert [event["change"] for event in daemon.events("lease")] == ["granted", "released"]
    use(daemon, "chat")


@pytest.mark.anyio
async def test_a_call_that_waits_blocks_no_other_and_can_be_withdrawn(serve, simgpu):
    daemon = serve({"a": BIG, "b": BIG}, simgpu(280))
    async with agent_of(daemon) as agent, anyio.create_task_group() as swapping:
        with daemon.busy("a"):
            async with anyio.create_task_group() as leasing:
                leasing.start_soon(agent.call_tool, "take_lease", {"note": "second thoughts"})
                await until(lambda: daemon.status()["leases"])
                leasing.cancel_scope.cancel()
            await until(lambda: not daemon.status()["leases"])
            swapping.start_soon(agent.call_tool, "swap", {"unit": "b"})
            await until(lambda: daemon.unit("b")["queued"])
            assert [unit["state"] for unit in (await call(agent, "status"))["units"]] == ["draining", "asleep"]
    assert loaded(daemon) == {"b"}


@pytest.mark.anyio
async def test_read_only_offers_no_action_and_errors_say_what_to_set(serve):
    daemon = serve({"a": SMALL}, server={"admin_keys": ["secret"]})
    async with agent_of(daemon, "--read-only", "--url", daemon.url) as agent:
        tools = (await agent.list_tools()).tools
        assert {tool.name: tool.annotations.read_only_hint for tool in tools} == dict.fromkeys(LOOKING, True)
        assert "Unknown tool" in await refusal(agent, "swap", unit="a")
        assert "LLAMA_SUPERVISOR_KEY" in await refusal(agent, "status")
        daemon.stop()
        assert "start llama-supervisor" in await refusal(agent, "status")


def test_without_the_sdk_it_says_what_to_install():
    script = "import sys; sys.modules['mcp'] = None; from supervisor.cli.ctl import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "mcp"], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "llama-supervisor[mcp]" in done.stderr
