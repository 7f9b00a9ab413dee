"""The MCP tools. Each is one call of the control API, and its docstring is what the agent reads."""

import inspect
import json
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Annotated, Any, Literal
from urllib.parse import quote

from anyio import to_thread
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from supervisor.cli.client import Client, DaemonError, unit_path, with_query
from supervisor.host.times import SINCE_FORMS

LONGEST_REPLY = 30_000
INSTRUCTIONS = (
    "llama-supervisor runs model servers, called units, that take turns on the GPUs. An inference request loads its "
    "unit by itself. Before a GPU job of your own, take a lease; release it when the job has freed its memory."
)
_KEY_ADVICE = "Ask the user to set LLAMA_SUPERVISOR_KEY, for this MCP server, to one of the daemon's admin_keys."
_NEXT_STEP = {
    "conflict": "Call status to see what holds the GPU. Wait for that to end, or lease less memory.",
    "invalid_api_key": _KEY_ADVICE,
    "admin_key_needed": _KEY_ADVICE,
    "unreachable": "Ask the user to start llama-supervisor, or to set LLAMA_SUPERVISOR_URL for this MCP server.",
}
_DEFAULT_NEXT_STEP = "If that does not say what to change, call status and recent_events: a crash event has a remedy."
_READ_ONLY = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ADDITIVE = ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=False, open_world_hint=False)
_DESTRUCTIVE = ToolAnnotations(read_only_hint=False, destructive_hint=True, idempotent_hint=True, open_world_hint=False)

Unit = Annotated[str, Field(min_length=1, description="The name or an alias of a unit, as status lists them.")]
OnlyUnit = Annotated[str | None, Field(description="Only this unit.")]
LeaseId = Annotated[str, Field(min_length=1, description="The id from take_lease.")]
Since = Annotated[str, Field(description=f"How far back: {SINCE_FORMS}.")]
Force = Annotated[bool, Field(description="Do not wait for running requests, which then fail.")]


@dataclass
class Tools:
    client: Client

    async def status(self) -> str:
        """Every unit's state and why, who holds each GPU's memory, and the leases. Wakes nothing: start here."""
        return await self._answer("GET", "/control/status")

    async def plan(self) -> str:
        """Each unit's GPU memory, whether it fits, its largest context, and which fit together. Wakes nothing."""
        return await self._answer("GET", "/control/plan")

    async def recent_events(
        self,
        types: Annotated[
            str, Field(description="Comma-separated. There are also request, perf, cache, job, progress and buffer.")
        ] = "state,crash,profile,lease,warning,reload",
        unit: OnlyUnit = None,
        limit: Annotated[int, Field(ge=1, le=200)] = 30,
        since: Annotated[str | None, Field(description=f"Reaches back past restarts: {SINCE_FORMS}.")] = None,
    ) -> str:
        """What has happened lately, newest first. A crash has its cause, evidence and remedy.

        `left_out` counts the older events, by type, that were beyond the limit.
        """
        path = with_query("/control/events", type=types.replace(" ", ""), unit=unit, since=since, limit=limit)
        reply = await self._call("GET", path)
        return _truncated_json(reply | {"events": reply["events"][::-1]})

    async def report(
        self,
        since: Since = "24h",
        unit: OnlyUnit = None,
        by: Literal["model", "profile", "flags", "mtp", "client"] = "model",
    ) -> str:
        """How fast past requests were, where their time went, and what crashed. `by` compares within each model."""
        return await self._answer("GET", with_query("/control/report", since=since, unit=unit, by=by))

    async def advice(self, since: Since = "7d", unit: OnlyUnit = None) -> str:
        """What crashed, and what makes llama units slow, most severe first, each with evidence and a fix."""
        return await self._answer("GET", with_query("/control/advice", since=since, unit=unit))

    async def swap(
        self,
        unit: Unit,
        hold: Annotated[str | None, Field(description='How long nothing may evict it, as in "30m".')] = None,
        force: Force = False,
    ) -> str:
        """Load a unit now, and put the others on its GPUs to sleep. Returns when it is ready, maybe in minutes."""
        return await self._answer("POST", unit_path(unit, "swap"), hold=hold, force=force)

    async def sleep(self, unit: Unit, force: Force = False) -> str:
        """Free the memory of a unit, or of "all". The next request wakes it; take_lease keeps the memory free."""
        return await self._answer("POST", unit_path(unit, "sleep"), force=force)

    async def take_lease(
        self,
        note: Annotated[str, Field(description="The lease's purpose, shown to waiting clients.")],
        memory: Annotated[str | None, Field(description='As in "8GiB". Without it, the whole GPU.')] = None,
        ttl: Annotated[str, Field(description="When the lease expires; cover the whole job.")] = "10m",
        gpu: Annotated[int, Field(description="The index of a GPU.")] = 0,
    ) -> str:
        """Take GPU memory for a job of your own. Returns once the units in the way have finished and gone to sleep.

        Those units cannot answer until release_lease. If your own model is one of them, you are stuck until the lease
        expires: run `supervisorctl lease -- COMMAND` in a shell instead, which releases the lease by itself.
        """
        return await self._answer("POST", "/control/leases", note=note, memory=memory, ttl=ttl, gpu=gpu)

    async def renew_lease(
        self,
        lease_id: LeaseId,
        ttl: Annotated[str | None, Field(description='From now, as in "10m". Default: the last ttl.')] = None,
    ) -> str:
        """Extend a lease. Call this before expires_in_seconds have passed."""
        return await self._answer("PUT", _lease_path(lease_id), ttl=ttl)

    async def release_lease(self, lease_id: LeaseId) -> str:
        """End a lease, once the job has freed its memory. Units wake by themselves at their next request."""
        return await self._answer("DELETE", _lease_path(lease_id))

    async def _answer(self, method: str, path: str, **body: object) -> str:
        return _truncated_json(await self._call(method, path, **body))

    async def _call(self, method: str, path: str, **body: object) -> Any:
        client = replace(self.client)
        try:
            return await to_thread.run_sync(client.call, method, path, body or None, abandon_on_cancel=True)
        except DaemonError as error:
            raise ToolError(f"{error}. {_NEXT_STEP.get(error.code, _DEFAULT_NEXT_STEP)}") from None
        finally:
            client.hang_up()  # or a cancelled call would still get its lease, and nobody would release it


def server(client: Client, *, read_only: bool) -> MCPServer:
    tools = Tools(client)
    offered: dict[Any, ToolAnnotations] = {
        **dict.fromkeys((tools.status, tools.plan, tools.recent_events, tools.report, tools.advice), _READ_ONLY),
        **dict.fromkeys((tools.swap, tools.sleep), _DESTRUCTIVE),
        **dict.fromkeys((tools.take_lease, tools.renew_lease), _ADDITIVE),
        tools.release_lease: _DESTRUCTIVE,
    }
    name = "llama-supervisor"
    served = MCPServer(name, instructions=INSTRUCTIONS, version=version(name), log_level="WARNING")
    for tool, hints in offered.items():
        if hints.read_only_hint or not read_only:
            served.add_tool(tool, description=inspect.getdoc(tool), annotations=hints, structured_output=False)
    return served


def _lease_path(lease_id: str) -> str:
    return f"/control/leases/{quote(lease_id, safe='')}"


def _truncated_json(reply: dict[str, Any]) -> str:
    """Drops the last items of the longest lists until the JSON fits, and counts them in `omitted`."""
    lists = {name: value for name, value in reply.items() if isinstance(value, list)}
    while len(text := json.dumps(reply, ensure_ascii=False)) > LONGEST_REPLY and any(lists.values()):
        longest = max(lists, key=lambda name: len(json.dumps(lists[name])))
        lists[longest].pop()
        omitted = reply.setdefault("omitted", {})
        omitted[longest] = omitted.get(longest, 0) + 1
    return text
