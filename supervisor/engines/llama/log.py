"""A llama.cpp program's log, turned into events and into what is known about the run."""

import re

import msgspec

from supervisor.core.events import Event, PerfEvent, ProgressEvent, WarningEvent
from supervisor.engines.llama.loading import Load
from supervisor.engines.llama.slot_log import SlotLog
from supervisor.engines.llama.timings import Timings, speed
from supervisor.engines.log import Log, Prefill
from supervisor.engines.logline import Author, Framing, decimal, strip_ansi

_MIN_TOKENS_FOR_SPEED = 32
_LOAD_OVER = re.compile(r": model loaded|listening on|all slots are idle|launch_slot_|^generate: n_ctx")
# What probes and new requests make the HTTP threads print, even while the model's own thread is stuck.
_NOT_WORK = re.compile(
    r"que |res |srv +(?:log_server_r|params_from_|stop:|add_waiting|remove_wait|update_slots: (?:all|run) slots)"
)
_SLOT_CONTEXT = re.compile(r"(?:new slot,? n_ctx(?:_slot)?|n_ctx_slot) = (\d+)")
_PROMPT_LENGTH = re.compile(r"(?:task\.n_tokens|n_prompt_tokens) = (\d+)")
_PREFILL = re.compile(
    r"prompt processing(?: progress)?, (?:n_tokens|n_past) = *(\d+),(?: [\w.]+ = *\d+,)? progress = (\d+[.,]\d+)"
    r"(?:, t = *\S+ s / *(\S+) tokens per second)?"
)
_GENERATION = re.compile(r"n_(?:decoded|gen) = *(\d+), tg = *(\S+) t/s")


class _Record(msgspec.Struct):
    """One line of `--log-jsonl`."""

    type: str = "log"
    level: str | int = "info"
    msg: str = ""
    message: str = ""
    text: str = ""


_decode_record = msgspec.json.Decoder(_Record).decode


class LlamaLog(Log):
    def __init__(self) -> None:
        super().__init__()
        self.slots = SlotLog()
        self._framing = Framing()
        self._timings = Timings()
        self._load: Load | None = Load(self.observed)
        self._cache_is_full = False

    def feed(self, line: str) -> list[Event]:
        if line.startswith('{"') and (unpacked := _unpack(line)) is not None:
            return [event for inner in unpacked for event in self._feed_plain(inner)]
        return self._feed_plain(line)

    @property
    def tasks_begun(self) -> int:
        return self.slots.tasks_begun

    def prefill(self, slot: int | None, after_task: int) -> Prefill | None:
        return self.slots.prefill(slot, after_task)

    def flush(self) -> list[Event]:
        return self._note_speed(self._timings.flush())

    def close(self) -> list[Event]:
        return [*self._end_load(completed=False), *self._timings.close()]

    def _feed_plain(self, line: str) -> list[Event]:
        text, author = self._framing.split(strip_ansi(line))
        self.crashes.read(text, author)
        if author is not Author.PROGRAM or not text:
            return []
        if not _NOT_WORK.match(text):
            self.progress += 1
        if (ended := self._timings.read(text)) is not None:
            self._cache_is_full = False
            return self._note_speed(ended)
        events = self.flush()
        self._follow_state(text)
        self.slots.read(text)
        if self._load:
            self._load.read(text)
            if _LOAD_OVER.search(text):
                events += self._end_load(completed=True)
        if event := self._read_work(text):
            events += self._note_speed([event])
        return events

    def _note_speed(self, events: list[Event]) -> list[Event]:
        for event in events:
            match event:
                case PerfEvent(prompt_tokens=n, prompt_tps=tps) | ProgressEvent(phase="prefill", tokens=n, tps=tps):
                    if tps and n >= _MIN_TOKENS_FOR_SPEED:
                        self.observed.prefill_speed = tps
                        self.slots.prefills += [(n, n / tps)] if isinstance(event, PerfEvent) else []
                    self.observed.longest_prefill = max(self.observed.longest_prefill, n)
        return events

    def _follow_state(self, text: str) -> None:
        if "sleeping state" in text:
            self.observed.self_sleeping = "entering" in text
        elif "load_model: loading model" in text:
            self._load = self._load or Load(self.observed)
        elif "all slots are idle" in text:
            self._cache_is_full = False
        elif "n_ctx" in text:
            if context := _SLOT_CONTEXT.search(text):
                self.observed.served_context = int(context[1])
            if length := _PROMPT_LENGTH.search(text):
                self.observed.prompt_tokens = int(length[1])

    def _read_work(self, text: str) -> Event | None:
        if "progress =" in text and (found := _PREFILL.search(text)):
            return ProgressEvent(phase="prefill", tokens=int(found[1]), fraction=decimal(found[2]), tps=speed(found[3]))
        if "tg =" in text and (found := _GENERATION.search(text)):
            return ProgressEvent(phase="generation", tokens=int(found[1]), tps=speed(found[2]))
        if "retrying with smaller batch size" in text and self.slots.has_just_purged:
            self.slots.has_just_purged = False
        elif "retrying with smaller batch size" in text and not self._cache_is_full:
            self._cache_is_full = True
            message = "the KV cache is full, so running requests may have to start again; raise -c, or lower -np"
            return WarningEvent(code="kv_cache_full", message=message)
        return None

    def _end_load(self, *, completed: bool) -> list[Event]:
        load, self._load = self._load, None
        return load.report(completed=completed) if load else []


def _unpack(line: str) -> list[str] | None:
    """The lines that a JSON record stands for, as the plain log has them; None if it is not one."""
    try:
        record = _decode_record(line)
    except (ValueError, RecursionError):
        return None
    text = record.msg or record.message or record.text
    if record.type != "log" or not text:
        return []
    level = "D" if str(record.level).lower().startswith("d") else "I"
    return f"0.00.000.000 {level} {text}".rstrip("\n").split("\n")
