"""The requests that a unit's command rules out, so that no server need be started to refuse them."""

from pathlib import Path
from typing import NamedTuple

from supervisor.engines import whisper
from supervisor.engines.base import Engine
from supervisor.engines.flags import OFF, Flag, flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.downloads import presets_in
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags

EMBEDDINGS = flag("--embedding --embeddings", "LLAMA_ARG_EMBEDDINGS", takes_value=False)
RERANKING = flag("--rerank --reranking", "LLAMA_ARG_RERANKING", takes_value=False)
POOLING = flag("--pooling", "LLAMA_ARG_POOLING")

_EMBEDDING_PATHS = ("/embedding", "/embeddings")
_RERANK_PATHS = ("/rerank", "/reranking")
_AUDIO_PATHS = ("/audio/transcriptions", "/audio/speech", "/tts")
_OTHER_SERVERS_PATHS = ("/audio/translations", "/images/generations", "/images/edits", "/images/variations")
_HEAD_BYTES = 64 << 10


class Unserved(NamedTuple):
    status: int
    code: str
    message: str


def why_unserved(engine: Engine, path: str) -> Unserved | None:
    """For a POST, as far as the command tells. Reads no file; see `may_serve_more`."""
    name = engine.spec.name
    if not engine.command.launcher:
        return None
    if isinstance(engine, whisper.WhisperEngine) and path != whisper.ROUTE:
        return Unserved(400, "wrong_kind", f"{name} is a whisper unit, which serves only {whisper.ROUTE}")
    if not isinstance(engine, LlamaEngine):
        return None
    if path.removeprefix("/v1") in _OTHER_SERVERS_PATHS:
        return Unserved(400, "wrong_kind", f"{name} is a llama unit, and llama-server has no {path}")
    flags = engine.effective_flags.plus(*(arg for each in engine.spec.fallbacks or () for arg in each.args))
    lack = _what_llama_lacks(flags, path.removeprefix("/v1"))
    return Unserved(501, "not_supported", f"{name} does not support {lack}") if lack else None


def may_serve_more(engine: Engine) -> bool:
    """Whether something other than its command has a say in what the server does. Blocks, and raises OSError."""
    program = engine.command.locate(engine.command.executable)
    if program and _head_of(program).startswith(b"#!"):
        return True
    if not isinstance(engine, LlamaEngine):
        return False
    downloads, model = engine.downloads, engine.main_model()
    is_router = not (downloads.names or engine.effective_flags.has(f.MODEL))
    may_have_preset = engine.effective_flags.has(f.HF_REPO) and (not model or downloads.has_settings_from_hub())
    turns_embeddings_on = bool(model and b".decision.type" in _head_of(model))
    return is_router or may_have_preset or turns_embeddings_on or not engine.build().refuses_by_its_flags


def _what_llama_lacks(flags: LlamaFlags, path: str) -> str | None:
    def is_on(switch: Flag) -> bool:
        return any(value not in OFF for value in flags.values_everywhere(switch))

    presets = presets_in(flags)
    embeds = is_on(EMBEDDINGS) or is_on(RERANKING) or any(each.startswith("--embd-") for each in presets)
    reranks = is_on(RERANKING) or (embeds and "rank" in flags.values_everywhere(POOLING))
    may_have_projector = presets or any(map(flags.has, (f.MMPROJ, f.MMPROJ_URL, f.HF_REPO)))
    if path in _EMBEDDING_PATHS and not embeds:
        return "embeddings: its command has no --embeddings"
    if path in _RERANK_PATHS and not reranks:
        return "reranking: its command has no --reranking"
    if path in _AUDIO_PATHS and not may_have_projector:
        return "audio: its command has no --mmproj"
    return None


def _head_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_HEAD_BYTES)
