"""Follows a stream of the daemon's, through lost connections and restarts."""

import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from supervisor.cli.client import Client, DaemonError
from supervisor.cli.common import NOT_FOUND
from supervisor.cli.layout import printable
from supervisor.cli.show import Json
from supervisor.host.times import format_time

RETRY_SECONDS = 0.25


def follow_stream(client: Client, path: str, **query: object) -> Iterator[Json]:
    """Yields records without end. Raises DaemonError if the first try fails, or if a later one is refused."""
    client, is_found_by_socket = replace(client), client.url is None
    cursor, has_answered, is_lost = None, False, False
    while True:
        try:
            if is_lost and is_found_by_socket:
                client.find_again()
            for record in client.records(path, **query, cursor=cursor):
                if is_lost:
                    _say(f"connected again, to {client.url}")
                cursor, has_answered, is_lost = record.get("cursor", cursor), True, False
                if "notice" in record:
                    _say(record["notice"])
                yield record
        except DaemonError as error:
            if not (has_answered and error.may_pass):
                raise
        if not has_answered:
            raise DaemonError(f"{client.url} ended the stream at once; restart it if it is an older release", NOT_FOUND)
        if not is_lost:
            _say("lost the daemon; waiting for it to come back")
        is_lost = True
        time.sleep(RETRY_SECONDS)


def _say(text: str) -> None:
    print(printable(f"{format_time(time.time())} {text}"), file=sys.stderr, flush=True)
