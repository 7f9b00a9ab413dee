"""whisper.cpp's server, behind OpenAI's transcription route."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from supervisor.core.crash import CURE_FOR_CUDA
from supervisor.core.events import Event, WarningEvent
from supervisor.core.spec import PORT, UnitSpec
from supervisor.engines.base import Access, Engine, Unserved, UpstreamError
from supervisor.engines.flags import Flags, flag
from supervisor.engines.log import Log

ROUTE = "/v1/audio/transcriptions"
SET_BY_US = (flag("--host"), flag("--port"), flag("--inference-path"), flag("--request-path"))
MODEL = flag("-m --model")
NO_GPU = flag("-ng --no-gpu", takes_value=False)
DEVICE = flag("-dev --device", "WHISPER_ARG_DEVICE")
CONVERT = flag("--convert", takes_value=False)
TMP_DIR = flag("--tmp-dir")

_BAD_NUMBER = re.compile(r"\bsto[fi]\b")


class WhisperLog(Log):
    def read(self, text: str) -> list[Event]:
        if "whisper_backend_init_gpu: no GPU found" in text:
            cure = f"; {CURE_FOR_CUDA}" if self.crashes.cuda_failure else ""
            message = f"whisper-server found no GPU, and runs on the CPU{cure}"
            return [WarningEvent(code="cpu_fallback", message=message)]
        return []


class _Failure(msgspec.Struct):
    error: str


class WhisperEngine(Engine):
    program = "whisper-server"
    log_reader = WhisperLog
    serves_any_api = False

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self.flags = Flags(self.command.args, self.command.env)
        gpus = () if self.flags.has(NO_GPU) else self.one_gpu(self.traits.gpus, max(self.flags.number(DEVICE) or 0, 0))
        self.traits = replace(self.traits, keeps_failed_options=True, gpus=gpus)

    def model_files(self) -> list[Path]:
        return [self.command.resolve(name) for name in self.flags.values(MODEL)[-1:] if self.command.launcher]

    def notes(self, *, has_config_file: bool = True) -> list[str]:
        for_scripts = [f"the script has to pass --inference-path {ROUTE}"]
        return super().notes() + ([] if self.command.launcher else for_scripts)

    def argv(self, fallback_args: Sequence[str], temporary_folder: Path) -> Sequence[str]:
        flags = self.flags.without(*SET_BY_US).plus(*fallback_args)
        flags = flags.plus("--host", "127.0.0.1", "--port", PORT, "--inference-path", ROUTE)
        if flags.has(CONVERT) and not flags.has(TMP_DIR):
            # It would write uploads to its working folder, which is read-only under systemd.
            flags = flags.plus("--tmp-dir", str(temporary_folder))
        return (*self.command.launcher, *flags.args)

    def access(self, method: str, path: str) -> Access:
        """/load swaps in any file on the machine, and ends the process if that is no model."""
        return Access.FORBIDDEN if path.endswith("/load") else super().access(method, path)

    def why_unserved(self, path: str) -> Unserved | None:
        message = f"{self.spec.name} is a whisper unit, which serves only {ROUTE}"
        return Unserved(400, "wrong_kind", message) if self.command.launcher and path != ROUTE else None

    def error_in(self, status: int, body: bytes) -> UpstreamError | None:
        """Up to 1.8.3 an error has status 200. A field that it cannot parse gives 500, in plain text."""
        try:
            message = msgspec.json.decode(body, type=_Failure).error
        except ValueError:
            if status != 500:
                return None
            text = " ".join(body.decode(errors="replace").split())
            return UpstreamError(*((400, "a field is not a valid number") if _BAD_NUMBER.search(text) else (500, text)))
        blames_client = any(word in message for word in ("read", "field", "convert", "conversion", "nvalid"))
        return UpstreamError(status if status >= 400 else 400 if blames_client else 500, message)
