"""The requests that a llama-server's flags rule out."""

from supervisor.engines.base import Unserved
from supervisor.engines.flags import OFF, Flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.downloads import presets_in
from supervisor.engines.llama.flags import LlamaFlags

_EMBEDDING_PATHS = ("/embedding", "/embeddings")
_RERANK_PATHS = ("/rerank", "/reranking")
_AUDIO_PATHS = ("/audio/transcriptions", "/audio/speech", "/tts")
_OTHER_SERVERS_PATHS = ("/audio/translations", "/images/generations", "/images/edits", "/images/variations")


def ruled_out(name: str, flags: LlamaFlags, path: str) -> Unserved | None:
    if path.removeprefix("/v1") in _OTHER_SERVERS_PATHS:
        return Unserved(400, "wrong_kind", f"{name} is a llama unit, and llama-server has no {path}")
    lack = _what_it_lacks(flags, path.removeprefix("/v1"))
    return Unserved(501, "not_supported", f"{name} does not support {lack}") if lack else None


def _what_it_lacks(flags: LlamaFlags, path: str) -> str | None:
    """Every request comes by here, so the flags are read only for a route that depends on them."""
    if path in _EMBEDDING_PATHS and not embeds(flags):
        return "embeddings: its command has no --embeddings"
    if path in _RERANK_PATHS and not reranks(flags):
        return "reranking: its command has no --reranking"
    if path in _AUDIO_PATHS and not _may_have_projector(flags):
        return "audio: its command has no --mmproj"
    return None


def embeds(flags: LlamaFlags) -> bool:
    has_preset = any(each.startswith("--embd-") for each in presets_in(flags))
    return _is_on(flags, f.EMBEDDINGS) or _is_on(flags, f.RERANKING) or has_preset


def reranks(flags: LlamaFlags) -> bool:
    return _is_on(flags, f.RERANKING) or (embeds(flags) and "rank" in flags.values_everywhere(f.POOLING))


def _may_have_projector(flags: LlamaFlags) -> bool:
    return bool(presets_in(flags)) or any(map(flags.has, (f.MMPROJ, f.MMPROJ_URL, f.HF_REPO)))


def _is_on(flags: LlamaFlags, switch: Flag) -> bool:
    return any(value not in OFF for value in flags.values_everywhere(switch))
