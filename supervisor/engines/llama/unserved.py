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
    def is_on(switch: Flag) -> bool:
        return any(value not in OFF for value in flags.values_everywhere(switch))

    presets = presets_in(flags)
    embeds = is_on(f.EMBEDDINGS) or is_on(f.RERANKING) or any(each.startswith("--embd-") for each in presets)
    reranks = is_on(f.RERANKING) or (embeds and "rank" in flags.values_everywhere(f.POOLING))
    may_have_projector = presets or any(map(flags.has, (f.MMPROJ, f.MMPROJ_URL, f.HF_REPO)))
    if path in _EMBEDDING_PATHS and not embeds:
        return "embeddings: its command has no --embeddings"
    if path in _RERANK_PATHS and not reranks:
        return "reranking: its command has no --reranking"
    if path in _AUDIO_PATHS and not may_have_projector:
        return "audio: its command has no --mmproj"
    return None
