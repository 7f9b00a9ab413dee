"""The --since option."""

from typing import Annotated

import typer

from supervisor.host.times import SINCE_FORMS, with_time_zone


def _checked(since: str | None) -> str | None:
    try:
        return with_time_zone(since) if since else None
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Since = Annotated[str | None, typer.Option(metavar="TIME", callback=_checked, help=f"How far back: {SINCE_FORMS}.")]
