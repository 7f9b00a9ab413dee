"""whisper.cpp's server, behind OpenAI's transcription route."""

import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from supervisor.core.events import Event, WarningEvent
from supervisor.core.profile import Profile
from supervisor.core.spec import PORT, UnitSpec
from supervisor.engines.base import Access, Engine, Objection, Plan
from supervisor.engines.flags import Flags, flag
from supervisor.engines.log import PlainLog
from supervisor.host.cache_dir import CacheDir

ROUTE = "/v1/audio/transcriptions"
OURS_TO_SET = (flag("--host"), flag("--port"), flag("--inference-path"), flag("--request-path"))
MODEL = flag("-m --model")
NO_GPU = flag("-ng --no-gpu", takes_value=False)
CONVERT = flag("--convert", takes_value=False)
TMP_DIR = flag("--tmp-dir")

_BAD_NUMBER = re.compile(r"\bsto[fi]\b")


class WhisperLog(PlainLog):
    def read(self, text: str) -> list[Event]:
        if "whisper_backend_init_gpu: no GPU found" in text:
            return [WarningEvent(code="cpu_fallback", message="whisper-server found no GPU, and runs on the CPU")]
        return []


class _Failure(msgspec.Struct):
    error: str


class WhisperEngine(Engine):
    program = "whisper-server"

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self.flags = Flags(spec.command[len(self.launcher) :])
        self.traits = replace(self.traits, leaks_options=True)
        if self.flags.has(NO_GPU):
            self.traits = replace(self.traits, gpus=())

    def model_files(self) -> list[Path]:
        return [self.resolve(name) for name in self.flags.values(MODEL)[-1:] if self.launcher]

    def notes(self) -> list[str]:
        return super().notes() + ([] if self.launcher else [f"the script has to pass --inference-path {ROUTE}"])

    async def plan(self, profile: Profile, socket: Path, cache_dir: CacheDir | None) -> Plan:
        if not self.launcher:
            return self.on_a_port(self.spec.command, WhisperLog(), self.fallback_args(profile))
        flags = self.flags.without(*OURS_TO_SET).plus(*self.fallback_args(profile))
        flags = flags.plus("--host", "127.0.0.1", "--port", PORT, "--inference-path", ROUTE)
        if flags.has(CONVERT) and not flags.has(TMP_DIR):
            # It would write uploads to its working folder, which is read-only under systemd.
            flags = flags.plus("--tmp-dir", str(socket.parent))
        return self.on_a_port([*self.launcher, *flags.args], WhisperLog())

    def access(self, method: str, path: str) -> Access:
        """/load swaps in any file on the machine, and ends the process if that is no model."""
        return Access.FORBIDDEN if path.endswith("/load") else super().access(method, path)

    def objection(self, status: int, body: bytes) -> Objection | None:
        """Up to 1.8.3 an error has status 200. A field that it cannot parse gives 500, in plain text."""
        try:
            message = msgspec.json.decode(body, type=_Failure).error
        except ValueError:
            if status != 500:
                return None
            text = " ".join(body.decode(errors="replace").split())
            return Objection(400, "a field is not a valid number") if _BAD_NUMBER.search(text) else Objection(500, text)
        blames_client = any(word in message for word in ("read", "field", "convert", "conversion", "nvalid"))
        return Objection(status if status >= 400 else 400 if blames_client else 500, message)
