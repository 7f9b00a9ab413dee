"""What a unit's model is and can do, for the lists from which clients choose."""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.spec import CapabilitiesSpec

_TAKES_TOOLS = re.compile(r"\btools\b")
_THINKS = re.compile(r"<think>|\[THINK\]|thinking|reasoning")
_INPUT_OF_MODALITY = {"vision": "image", "audio": "audio", "video": "video"}


class ModelFacts(Struct, frozen=True):
    """The defaults are those of a model whose files cannot be read. It is taken to do whatever a chat model can."""

    inputs: tuple[str, ...] = ("text",)
    outputs: tuple[str, ...] = ("text",)
    chat_template: str | None = None
    declared: CapabilitiesSpec = CapabilitiesSpec()
    embeds: bool = False
    reranks: bool = False
    infills: bool = False
    tags: tuple[str, ...] = ()

    architecture: str = ""
    quantization: str = ""
    parameters: int = 0
    trained_context: int = 0
    embedding_length: int = 0
    vocabulary: int = 0
    size_bytes: int = 0
    modified: float | None = None

    @property
    def is_known(self) -> bool:
        return self.chat_template is not None

    @property
    def takes_tools(self) -> bool:
        if self.declared.tools is not None:
            return self.declared.tools
        return self.chats and (self.chat_template is None or bool(_TAKES_TOOLS.search(self.chat_template)))

    @property
    def thinks(self) -> bool | None:
        if self.declared.thinking is not None or self.chat_template is None:
            return self.declared.thinking
        return bool(_THINKS.search(self.chat_template))

    @property
    def chats(self) -> bool:
        return "text" in self.inputs and "text" in self.outputs and not (self.embeds or self.reranks)

    def with_props(self, props: dict[str, Any]) -> "ModelFacts":
        """A llama-server that has loaded the model knows best."""
        template = props.get("chat_template_tool_use") or props.get("chat_template")
        facts = replace(self, chat_template=template) if isinstance(template, str) else self
        if not isinstance(modalities := props.get("modalities"), dict):
            return facts
        media = (each for key, each in _INPUT_OF_MODALITY.items() if modalities.get(key))
        return replace(facts, inputs=("text", *media))

    def as_props(self) -> dict[str, Any]:
        """The part of llama-server's /props that can be known without it."""
        return {
            "modalities": {key: each in self.inputs for key, each in _INPUT_OF_MODALITY.items()},
            "chat_template_caps": dict.fromkeys(("supports_tools", "supports_tool_calls"), self.takes_tools),
            **({} if self.chat_template is None else {"chat_template": self.chat_template}),
        }

    def as_declared(self, declared: CapabilitiesSpec | None) -> "ModelFacts":
        if not declared:
            return self
        inputs, outputs = declared.input or self.inputs, declared.output or self.outputs
        embeds = self.embeds if declared.embedding is None else declared.embedding
        return replace(self, inputs=inputs, outputs=outputs, embeds=embeds, declared=declared)
