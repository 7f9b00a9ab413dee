"""Gathers the verbs of `supervisorctl`."""

from typing import Annotated

import typer

from supervisor.cli import doctor, lease, mcp, offline, report, top, trials, verbs
from supervisor.cli.client import KEY_VARIABLE, URL_VARIABLE, Client
from supervisor.cli.common import Version, command_line

app = command_line("Watch and steer llama-supervisor.")
for _part in (verbs, top, lease, report, doctor, trials, mcp, offline):
    app.add_typer(_part.app)


@app.callback()
def connect(
    context: typer.Context,
    url: Annotated[
        str | None, typer.Option(envvar=URL_VARIABLE, help="http://HOST:PORT or unix:PATH of the daemon.")
    ] = None,
    key: Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="One of its admin_keys.")] = None,
    version: Version = False,
) -> None:
    context.obj = Client(url, key)
