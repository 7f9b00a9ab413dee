"""What has been passed on of a streamed reply."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from supervisor.core.loops import LoopWatch
from supervisor.gateway.apis.base import ODD_SHAPE, ReplyBuilder, StreamEvent
from supervisor.gateway.apis.usage import Json

MOST_DELTAS_KEPT = 1 << 20
MOST_OPENING_KEPT = 16


@dataclass(slots=True)
class Transcript:
    builder: ReplyBuilder | None = None
    """Only for a reply that a guard can end early, or that is put together for its client."""
    loop_watch: LoopWatch | None = None
    answer: bytearray = field(default_factory=bytearray)
    """UTF-8 takes a tenth of the memory of a string for each token."""
    thinking: bytearray = field(default_factory=bytearray)
    deltas: int = 0
    """Events with output. Each is one token, with few exceptions."""
    thinking_deltas: int = 0
    first_output_time: float | None = None
    last_output_time: float = 0.0
    last_output: Json = field(default_factory=dict)
    opening: list[Json] = field(default_factory=list)
    """The first events without output, which open the reply and its blocks."""
    is_all_text: bool = True
    is_ending: bool = False
    """The answer has stopped, although events may follow."""
    is_looping: bool = False
    is_complete: bool = False
    has_error: bool = False

    def add(self, event: StreamEvent) -> None:
        delta = event.delta
        self.has_error |= event.error is not None
        self.is_complete |= delta.is_last and not self.has_error
        self.is_ending |= delta.has_stop_reason or delta.is_last or self.has_error
        if self.builder and event.data:
            with suppress(*ODD_SHAPE):
                self.builder.add(event.data)
        if not delta.is_output:
            if event.data and len(self.opening) < MOST_OPENING_KEPT:
                self.opening.append(event.data)
            return
        self.deltas += 1
        self.thinking_deltas += bool(delta.thinking)
        self.last_output_time, self.last_output = time.time(), event.data
        self.first_output_time = self.first_output_time or self.last_output_time
        self.is_all_text &= not delta.is_other_output and self.deltas <= MOST_DELTAS_KEPT
        if self.is_all_text:
            self.answer += delta.answer.encode()
            self.thinking += delta.thinking.encode()
        if self.loop_watch and (text := delta.answer or delta.thinking):
            self.is_looping |= self.loop_watch.is_looping_after(text)
