"""Reads what a llama unit's model can do from its command and its files, without loading it."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from supervisor.core.model_facts import ModelFacts
from supervisor.engines.flags import flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.unserved import embeds, reranks
from supervisor.host.gguf import LONGEST_TEXT, Header, parts_of, read_header
from supervisor.host.stamps import Stamp, head_of, stamps

TAGS = flag("--tags", "LLAMA_ARG_TAGS")
TEMPLATE = flag("--chat-template", "LLAMA_ARG_CHAT_TEMPLATE")
_FILE_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K IQ2_XXS IQ2_XS "
    "Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0"
)
_QUANTIZATIONS = {number: name for number, name in enumerate(_FILE_TYPES.split()) if name != "-"}
_INPUTS = {"clip.has_vision_encoder": "image", "clip.has_audio_encoder": "audio"}
_INFILL_TOKENS = {"tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"}


def facts_from_flags(flags: LlamaFlags) -> ModelFacts:
    inputs = ("text", "image") if flags.has(f.MMPROJ) or flags.has(f.MMPROJ_URL) else ("text",)
    return _with_flags(ModelFacts(inputs), flags)


def read_facts(flags: LlamaFlags, model: Path, resolve: Callable[[str], Path]) -> ModelFacts:
    """`flags` name local files. Raises OSError or ValueError."""
    parts, projector = parts_of(model), [resolve(name)] if (name := flags.value(f.MMPROJ)) else []
    facts = _in_headers(tuple(parts), tuple(projector), tuple(stamps([*parts, *projector])))
    if name := flags.value(f.TEMPLATE_FILE):
        facts = replace(facts, chat_template=head_of(resolve(name), LONGEST_TEXT).decode(errors="replace"))
    elif template := flags.value(TEMPLATE):
        facts = replace(facts, chat_template=template)
    return _with_flags(facts, flags)


def _with_flags(facts: ModelFacts, flags: LlamaFlags) -> ModelFacts:
    return replace(facts, embeds=embeds(flags), reranks=reranks(flags), tags=tuple(flags.items(TAGS)))


@lru_cache(maxsize=1024)
def _in_headers(parts: tuple[Path, ...], projectors: tuple[Path, ...], _version: tuple[Stamp, ...]) -> ModelFacts:
    header, *others = map(read_header, parts)
    projector = read_header(projectors[0]).figures if projectors else {}
    template = header.texts.get("tokenizer.chat_template.tool_use") or header.texts.get("tokenizer.chat_template", "")
    return ModelFacts(
        inputs=("text", *(modality for key, modality in _INPUTS.items() if projector.get(key))),
        outputs=_outputs(header, speaks=bool(projector.get("clip.has_gen_audio_encoder")), chats=bool(template)),
        chat_template=template,
        infills=bool(_INFILL_TOKENS & header.figures.keys()),
        architecture=header.texts.get("general.architecture", ""),
        quantization=_QUANTIZATIONS.get(header.figures.get("general.file_type", -1), ""),
        parameters=sum(each.parameters for each in (header, *others)),
        trained_context=header.figure("context_length"),
        embedding_length=header.figure("embedding_length"),
        vocabulary=header.figures.get("tokenizer.ggml.tokens", 0),
        size_bytes=sum(part.stat().st_size for part in parts),
        modified=parts[0].stat().st_mtime,
    )


def _outputs(header: Header, *, speaks: bool, chats: bool) -> tuple[str, ...]:
    if any(key.endswith(".decision.type") for key in header.texts):
        return ("decisions",)
    return (("text", "audio") if chats else ("audio",)) if speaks else ("text",)
