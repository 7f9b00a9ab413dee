"""Reads a server's stream of events, and holds some back so that the stream can be continued where it stops."""

from contextlib import suppress

import msgspec

from supervisor.gateway.apis.base import ODD_SHAPE, Api, Delta, Json, Rewrite, StreamEvent, Usage, encode_event

LONGEST_EVENT = 16 << 20
MOST_HELD = 100
_decode = msgspec.json.Decoder(Json).decode


class EventParser:
    def __init__(self, api: Api, usage: Usage, rewrite: Rewrite | None = None) -> None:
        self._api, self._usage, self._rewrite = api, usage, rewrite
        self._partial = b""

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        data = self._partial + chunk
        separator = b"\r\n\r\n" if b"\r" in data else b"\n\n"
        *whole, self._partial = data.split(separator)
        events = [event for sse in whole if (event := self._parse(sse + separator))]
        return events + self.flush() if len(self._partial) > LONGEST_EVENT else events

    def flush(self) -> list[StreamEvent]:
        """The bytes after the last blank line, as an event."""
        sse, self._partial = self._partial, b""
        return [event] if sse and (event := self._parse(sse)) else []

    def _parse(self, sse: bytes) -> StreamEvent | None:
        payload = sse.partition(b":" if sse.startswith(b"error:") else b"data:")[2]
        error = payload if sse.startswith((b"error:", b"event: error")) else None
        try:
            data = _decode(payload)
            if data.get("error"):
                error = payload
            elif self._rewrite and not error:
                if (data := self._rewrite(data)) is None:
                    return None
                sse = encode_event(data, data["type"] if sse.startswith(b"event:") else None).sse
            delta = Delta() if error else self._api.read(data)
        except ODD_SHAPE:  # the client gets it as it is
            return StreamEvent(sse, delta=Delta(is_last=payload.strip() == b"[DONE]"), error=error)
        if delta.is_last or delta.has_stop_reason or not delta.is_output or "usage" in data:
            with suppress(*ODD_SHAPE):
                self._api.read_usage(data, self._usage)
        return StreamEvent(sse, data, delta, error)


class HoldBack:
    """The opening events wait for the first output. Where the answer can be continued, the closing events wait for
    the last, and white space for the next word, because a chat template trims it from the text to be continued.
    """

    def __init__(self, *, can_continue: bool) -> None:
        self._can_continue = can_continue
        self._has_output = False
        self.held: list[StreamEvent] = []
        self.has_ended = False
        """The server has sent its last event, or an error."""
        self.has_stop_reason = False

    def release(self, event: StreamEvent) -> list[StreamEvent]:
        """Takes the next event, and returns those that may go to the client now."""
        delta = event.delta
        self.has_ended |= delta.is_last or event.error is not None
        self.has_stop_reason = delta.has_stop_reason or (self.has_stop_reason and not delta.is_output)
        self._can_continue &= not delta.is_other_output
        self._has_output |= delta.is_output
        is_progress = "prompt_progress" in event.data and not (delta.is_output or self.has_ended)
        if is_progress or event.sse.startswith(b":"):
            return [StreamEvent(event.sse)]
        self.held.append(event)
        is_safe_stop = delta.is_output and not delta.answer[-1:].isspace() if self._can_continue else self._has_output
        if not (is_safe_stop or self.has_ended or len(self.held) > MOST_HELD):
            return []
        released, self.held = self.held, []
        return released
