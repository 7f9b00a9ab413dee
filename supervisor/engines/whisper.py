"""whisper.cpp's server, behind OpenAI's transcription route."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from supervisor.core.crash import CURE_FOR_CUDA
from supervisor.core.events import Event, WarningEvent
from supervisor.core.model_facts import ModelFacts
from supervisor.core.spec import PORT, UnitSpec
from supervisor.engines.base import Access, Engine, OwnRoute, Unserved, UpstreamError
from supervisor.engines.flags import Flags, flag
from supervisor.engines.log import Log
from supervisor.host.process import Command, blocking_output_of
from supervisor.host.stamps import fingerprint

ROUTE = "/v1/audio/transcriptions"
TRANSLATIONS = "/v1/audio/translations"
OTHER_SPELLING = "/audio/transcriptions"
SET_BY_US = (flag("--host"), flag("--port"), flag("--inference-path"), flag("--request-path"))
MODEL = flag("-m --model")
NO_GPU = flag("-ng --no-gpu", takes_value=False)
DEVICE = flag("-dev --device", "WHISPER_ARG_DEVICE")
CONVERT = flag("--convert", takes_value=False)
TMP_DIR = flag("--tmp-dir")
DIARIZE = flag("-di --diarize", takes_value=False)
LANGUAGE = flag("-l --language")
HELP_TIMEOUT = 10.0
ONLY_SOME_FORMATS = "it reads WAV, MP3, FLAC and Ogg Vorbis, but not the webm, m4a and opus of browsers and phones"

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
    facts = ModelFacts(inputs=("audio",))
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
        if not self.command.launcher:
            return [*super().notes(), f"the script has to pass --inference-path {ROUTE}, and for webm --convert"]
        obstacle = not self.file_problems() and self._why_not_converting()
        return super().notes() + ([f"{ONLY_SOME_FORMATS}: {obstacle}"] if obstacle else [])

    def argv(self, fallback_args: Sequence[str], temporary_folder: Path) -> Sequence[str]:
        flags = self.flags.without(*SET_BY_US).plus(*fallback_args)
        flags = flags.plus("--host", "127.0.0.1", "--port", PORT, "--inference-path", ROUTE)
        if not (flags.has(CONVERT) or self._why_not_converting()):
            flags = flags.plus("--convert")
        if flags.has(CONVERT) and not flags.has(TMP_DIR):
            # It would write uploads to its working folder, which is read-only under systemd.
            flags = flags.plus("--tmp-dir", str(self._empty_folder_in(temporary_folder)))
        return (*self.command.launcher, *flags.args)

    def _why_not_converting(self) -> str | None:
        """Blocks. The server exits at once if it is given a flag that it lacks, or cannot run ffmpeg."""
        if self.flags.has(CONVERT):
            return None
        if self.flags.has(DIARIZE):
            return "converting them would mix the two channels that --diarize needs"
        if "ffmpeg version" not in self._output_of(*self.command.launcher[:-1], "ffmpeg", "-version"):
            return "install ffmpeg on the unit's PATH"
        if TMP_DIR.name not in self._output_of(*self.command.launcher, "--help"):
            return "update whisper.cpp to a release that has --tmp-dir"
        return None

    def _output_of(self, *argv: str) -> str:
        with suppress(OSError):
            return blocking_output_of(Command(argv, self.command.env, self.spec.cwd), HELP_TIMEOUT)
        return ""

    def _empty_folder_in(self, parent: Path) -> Path:
        """An upload that cannot be converted is left behind, and the server is then restarted."""
        folder = parent / f"uploads-{fingerprint(self.spec.name)}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    def own_route(self, path: str) -> OwnRoute | None:
        """A request for a translation has no `language`, and the server would take the speech for English."""
        if path == TRANSLATIONS:
            return OwnRoute(ROUTE, {"translate": "true", "language": self.flags.value(LANGUAGE) or "auto"})
        return OwnRoute(ROUTE, {}) if path == OTHER_SPELLING else None

    def access(self, method: str, path: str) -> Access:
        """/load swaps in any file on the machine, and ends the process if that is no model."""
        return Access.FORBIDDEN if path.endswith("/load") else super().access(method, path)

    def why_unserved(self, path: str) -> Unserved | None:
        message = f"{self.spec.name} is a whisper unit, which serves only {ROUTE} and {TRANSLATIONS}"
        is_served = path == ROUTE or self.own_route(path) or not self.command.launcher
        return None if is_served else Unserved(400, "wrong_kind", message)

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
        if message == "failed to read audio data":  # which it says only if it does not convert
            message += f"; without ffmpeg {ONLY_SOME_FORMATS}; `supervisorctl check` says what to do"
        return UpstreamError(status if status >= 400 else 400 if blames_client else 500, message)
