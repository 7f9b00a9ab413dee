"""`supervisorctl mcp`: the daemon as tools for an agent."""

from importlib.util import find_spec
from typing import Annotated

import typer

from supervisor.cli.exits import FAILED, fail

app = typer.Typer()


@app.command()
def mcp(
    context: typer.Context,
    read_only: Annotated[bool, typer.Option("--read-only", help="Leave out the tools that change anything.")] = False,
) -> None:
    """Serve status, swap, sleep, leases, events, report and advice to an MCP client, on stdin and stdout."""
    if not find_spec("mcp"):
        fail("this needs the MCP SDK; install llama-supervisor with its extra, as llama-supervisor[mcp]", FAILED)
    from supervisor.cli.mcp_tools import server

    server(context.obj, read_only=read_only).run()
