"""`supervisorctl connect`: a client's settings on stdout, and what to know about them on stderr."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated
from urllib.parse import quote

import typer

from supervisor.cli.client import Client, web_address
from supervisor.cli.client_settings import CLIENTS, KEY_VARIABLE, Connection, KnownClient
from supervisor.cli.common import NOT_FOUND, USAGE, AsJson, fail
from supervisor.cli.layout import print_message
from supervisor.cli.show import Json, print_json

app = typer.Typer()


@app.command()
def connect(
    context: typer.Context,
    client: Annotated[str, typer.Argument(help=f"One of: {', '.join(CLIENTS)}.")],
    unit: Annotated[str | None, typer.Argument(help="A unit, an alias or a pool.")] = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="Where the client reaches the daemon, if it runs elsewhere.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a client's settings, with this daemon's address and the context that the unit has."""
    if not (known := CLIENTS.get(client)):
        fail(f"there are no settings for {client!r}; the clients are: {', '.join(CLIENTS)}", USAGE)
    daemon: Client = context.obj
    status = daemon.get("/control/status")
    name = unit or status["default_model"] or _a_chat_model(daemon)
    model = daemon.get(path := f"/v1/models/{quote(name, safe='')}")
    if known.least_context and not _chats(model):
        fail(f"{name} is no chat model", USAGE)
    llamas = [each for each in status["units"] if each["kind"] == "llama"]
    if known.least_context and not model["context_length"] and any(name in (u["name"], *u["aliases"]) for u in llamas):
        print_message(f"Loading {name}, since only its server can tell what context it gets.", sys.stderr)
        daemon.get("/props", model=name, autoload="true")
        model = daemon.get(path)
    url, takes_images = web_address(address or daemon.url) or status["url"], model["capabilities"]["vision"]
    connection = Connection(url, status["needs_key"], name, model["context_length"], takes_images)
    settings = known.settings(connection)
    notes = [known.how_to_use.format(shlex.quote(name)), *_warnings(client, known, connection, model)]
    if as_json:
        print_json(asdict(connection) | {"settings": settings, "notes": notes})
    else:
        print(settings, end="", flush=True)
        print_message("\n".join(notes), sys.stderr)


def _chats(model: Json) -> bool:
    modalities = model["architecture"]
    is_text = "text" in modalities["input_modalities"] and "text" in modalities["output_modalities"]
    return is_text and not model["capabilities"]["embedding"]


def _a_chat_model(daemon: Client) -> str:
    if not (models := list(filter(_chats, daemon.get("/v1/models")["data"]))):
        fail("the daemon has no chat model", NOT_FOUND)
    chosen = max(models, key=_preference)
    if others := [each["id"] for each in models if each is not chosen]:
        note = f"These settings are for {chosen['id']}. For another, add its name: {', '.join(others)}."
        print_message(note, sys.stderr)
    return str(chosen["id"])


def _preference(model: Json) -> tuple[bool, ...]:
    """A remote unit is only taken to have tools, and always counts as loaded, so a model with a file comes first."""
    return "size" in model["meta"], model["capabilities"]["function_calling"], model["status"]["value"] == "loaded"


def _warnings(client: str, known: KnownClient, connection: Connection, model: Json) -> Iterator[str]:
    name, context = connection.model, connection.context
    if connection.needs_key:
        yield f"First set {KEY_VARIABLE} to one of the daemon's api_keys."
    if connection.needs_key and client == "ollama":
        yield "Ollama's libraries send that key, but the `ollama` command cannot."
    if not known.least_context:
        return
    if not context:
        yield f"The context of {name} is not known, so {client} will assume one of its own."
    elif context < known.least_context:
        yield f"{name} has a context of {context:,} tokens; {client} works well from {known.least_context:,} up."
    if not model["capabilities"]["function_calling"]:
        yield f"The chat template of {name} has no place for tools, so {client} can neither read nor edit files."
