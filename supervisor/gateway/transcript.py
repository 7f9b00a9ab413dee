"""Follows a stream of server-sent events on its way to the client."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from supervisor.core.loops import LoopWatch
from supervisor.gateway.dialects import Dialect, Mend, Piece, sse
from supervisor.gateway.drafts import Draft
from supervisor.gateway.usage import Json, Usage

LONGEST_EVENT = 16 << 20
MOST_HELD = 100
MOST_PIECES = 1 << 20
ODD_SHAPE = (ValueError, AttributeError, TypeError, LookupError)
"""What reading a reply raises when it is not as its API has it."""
_decode = msgspec.json.Decoder(Json).decode


@dataclass(slots=True)
class Said:
    """What the client has been sent. The text is UTF-8, at a tenth of the memory that a string for each token takes."""

    answer: bytearray = field(default_factory=bytearray)
    thinking: bytearray = field(default_factory=bytearray)
    is_all_text: bool = True
    pieces: int = 0
    thinking_pieces: int = 0
    began: float | None = None
    latest: Json = field(default_factory=dict)
    """The last event with output in it."""

    def __bool__(self) -> bool:
        return self.pieces > 0

    def add(self, piece: Piece, event: Json) -> None:
        self.pieces += 1
        self.began, self.latest = self.began or time.time(), event
        if piece.is_other_output or self.pieces > MOST_PIECES:
            self.is_all_text = False
        elif piece.thinking:
            self.thinking_pieces += 1
            self.thinking += piece.thinking.encode()
        if self.is_all_text:
            self.answer += piece.answer.encode()


class Transcript:
    """Passes on whole events, unchanged, but only up to a point from which the answer could be continued.

    So the opening events wait for the first output, and the closing ones for the last. White space waits for the next
    word, because a chat template trims it from the text that a model is asked to continue.
    """

    def __init__(
        self, dialect: Dialect, usage: Usage, draft: Draft | None = None, loops: LoopWatch | None = None
    ) -> None:
        self._dialect = dialect
        self._usage = usage
        self._partial = b""
        self._held: list[tuple[bytes, Piece, Json]] = []
        self._mend: Mend | None = None
        self._loops = loops
        self.draft = draft
        self.said = Said()
        self.is_looping = False
        self.is_complete = False
        self.error: bytes | None = None
        """The server's error event, which is held until `rest`, since it may be one that a restart cures."""

    def begin_attempt(self, mend: Mend | None = None) -> None:
        self._partial, self._mend, self.error = b"", mend, None
        self._held.clear()

    def feed(self, chunk: bytes) -> bytes:
        """What may go to the client now."""
        data = self._partial + chunk
        separator = b"\r\n\r\n" if b"\r" in data else b"\n\n"
        *events, self._partial = data.split(separator)
        passed = b"".join([self._take(event + separator) for event in events])
        return passed + self.rest() if len(self._partial) > LONGEST_EVENT else passed

    def rest(self) -> bytes:
        rest, self._partial = self._release() + self._partial, b""
        return rest

    def cut_short(self) -> bytes:
        """Ends the stream here, as at a limit on tokens."""
        assert self.draft
        frames = [self._release()]
        self._usage.completion_tokens, self.is_complete = self.said.pieces, True
        for event in self.draft.ending(self._usage):
            self.draft.add(event)
            frames.append(sse(event, event["type"] if self.draft.names_events else None))
        return b"".join(frames) + (b"data: [DONE]\n\n" if self.draft.ends_with_done else b"")

    def _take(self, event: bytes) -> bytes:
        if event.startswith(b":"):
            return event
        is_error = event.startswith((b"error:", b"event: error"))
        data = event.partition(b":" if event.startswith(b"error:") else b"data:")[2]
        content: Json = {}
        try:
            content = _decode(data)
            if is_error or "error" in content:
                self.error = data
            elif self._mend:
                if (mended := self._mend(content)) is None:
                    return b""
                event = sse(mended, mended["type"] if event.startswith(b"event:") else None)
            piece = self._dialect.read(content)
            is_output = piece.is_output
        except ODD_SHAPE:  # not ours to judge: the client gets it as it is
            piece, is_output = Piece(is_last=data.strip() == b"[DONE]"), False
        if piece.is_last or not is_output or "usage" in content:
            with suppress(*ODD_SHAPE):
                self._usage.absorb(content)
            if "prompt_progress" in content and not (is_output or piece.is_last):
                return event
            self.is_complete |= piece.is_last and not self.error
        if not self._may_pass(piece, is_output=is_output):
            self._held.append((event, piece, content))
            return b""
        earlier = self._release() if self._held else b""
        self._note(piece, content)
        return earlier + event

    def _may_pass(self, piece: Piece, *, is_output: bool) -> bool:
        if self.error:
            return False
        if self.is_complete or len(self._held) >= MOST_HELD:
            return True
        if self._dialect.can_continue and self.said.is_all_text:
            return is_output and not piece.answer[-1:].isspace()
        return is_output or bool(self.said)

    def _release(self) -> bytes:
        held, self._held = self._held, []
        for _, piece, content in held:
            self._note(piece, content)
        return b"".join(event for event, _, _ in held)

    def _note(self, piece: Piece, content: Json) -> None:
        if piece.is_output:
            self.said.add(piece, content)
        if self._loops and (text := piece.answer or piece.thinking):
            self.is_looping |= self._loops.is_looping_after(text)
        if self.draft and content:
            with suppress(*ODD_SHAPE):
                self.draft.add(content)
