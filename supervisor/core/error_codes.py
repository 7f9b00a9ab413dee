"""The `error` of a failed request, and the `cause` of a crash, in words. The CLI needs this to import quickly."""

from supervisor.core.crash import Cause

CRASHES: dict[str, str] = {
    Cause.OOM_WEIGHTS: "ran out of memory for its weights",
    Cause.OOM_KV: "ran out of memory for its context",
    Cause.OOM_COMPUTE: "ran out of memory for its compute buffer",
    Cause.OOM_RUNTIME: "ran out of memory while it worked",
    Cause.OOM_MMPROJ: "ran out of memory for its image projector",
    Cause.OOM_HOST: "ran out of RAM",
    Cause.CONFIG_ERROR: "has an error in its command or its files",
    Cause.KILLED: "was killed, perhaps for lack of RAM",
    Cause.STALLED: "stopped making progress",
    Cause.CRASH_OTHER: "hit an error",
    Cause.UNREACHABLE: "could not reach a machine that it needs",
    Cause.UNKNOWN: "exited unexpectedly",
}
"""Each follows the name of a unit."""

_ERRORS = {
    **{cause: f"the unit {words}" for cause, words in CRASHES.items()},
    "cancelled": "an operator cancelled it",
    "client_left": "the client hung up before the reply was complete",
    "deadline": "the unit did not answer within its `deadline`",
    "exceed_context_size_error": "the prompt is longer than the context",
    "forbidden": "the route is blocked for this unit",
    "held_off": "the units of its pool were all kept from the GPU",
    "interrupted": "the unit was ended by force, as with `sleep --force`",
    "model_not_found": "the unit was removed from the config",
    "no_room": "there was no room on the GPU to start the unit",
    "queue_full": "the unit already had `max_requests` requests",
    "queue_timeout": "it waited for longer than `queue_timeout`",
    "shutting_down": "the daemon was shutting down",
    "stopped": "an operator had stopped the unit",
    "too_many_requests": "the daemon was out of open files",
    "authentication_error": "the server refused the key",
    "permission_error": "the server forbids this request",
    "not_found_error": "the server has no such route, model or file",
    "rate_limit_error": "the server had too many requests",
    "not_supported_error": "the server was not started with support for this",
    "invalid_request_error": "the server found a mistake in the request",
    "server_error": "the server could not process it; see the unit's log",
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
}


def describe_crash(cause: str) -> str:
    return CRASHES.get(cause, "crashed")


def error_type(status: int) -> str:
    """What llama-server would call an error with this status. An error within a stream has the status 200."""
    return _TYPES.get(status, "invalid_request_error" if 400 <= status < 500 else "server_error")


def has_failed(status: int | None, stop_reason: str | None) -> bool:
    """A stream can fail after its status 200. `HAS_FAILED_SQL` asks the same of the history."""
    return (status or 0) >= 400 or stop_reason == "error"


HAS_FAILED_SQL = "(coalesce(status, 0) >= 400 OR stop_reason IS 'error')"


def describe_error(error: str | None, status: int | None) -> str:
    """Why a request failed. `error` may be a server's own code, or missing in the history of an earlier release."""
    if (error, status) == ("upstream_error", 502):
        return "the server broke off its reply"
    return _ERRORS.get(error or "") or _ERRORS["client_left" if status == 499 else error_type(status or 0)]
