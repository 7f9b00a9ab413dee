"""The settings with which each client reaches a model here, as text for a shell or for the client's own file."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tomli_w

KEY_VARIABLE = "LLAMA_API_KEY"
"""Settings name this in place of a key, so that they can be shown and shared."""
PROVIDER = "llama-supervisor"
LONGEST_ANSWER = 32000


@dataclass(frozen=True)
class Connection:
    url: str
    needs_key: bool
    model: str
    context: int | None
    takes_images: bool

    @property
    def answer_tokens(self) -> int:
        """An agent keeps this much of the context free, so a small context must not go to it whole."""
        return min(self.context // 4, LONGEST_ANSWER) if self.context else LONGEST_ANSWER


def _exports(variables: dict[str, object]) -> str:
    return "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items() if value)


def _export_of_key(name: str, to: Connection) -> str:
    return f'export {name}="${KEY_VARIABLE}"\n' if to.needs_key else f"export {name}=none\n"


def _claude(to: Connection) -> str:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU"))
    return (
        _exports({"ANTHROPIC_BASE_URL": to.url})
        + _export_of_key("ANTHROPIC_AUTH_TOKEN", to)
        + _exports(dict.fromkeys(("ANTHROPIC_MODEL", *tiers), to.model))
        + _exports({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": to.context, "CLAUDE_CODE_MAX_OUTPUT_TOKENS": to.answer_tokens})
        + _exports({"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1})
    )


def _codex(to: Connection) -> str:
    provider = {"name": PROVIDER, "base_url": f"{to.url}/v1", "wire_api": "responses"}
    provider |= {"env_key": KEY_VARIABLE} if to.needs_key else {}
    limits = {"model_context_window": to.context} if to.context else {}
    if to.context:  # the request by which it compacts has to fit too
        limits["model_auto_compact_token_limit"] = to.context - to.answer_tokens
    return tomli_w.dumps(
        {"model": to.model, "model_provider": PROVIDER, **limits, "model_providers": {PROVIDER: provider}}
    )


def _opencode(to: Connection) -> str:
    model: dict[str, object] = {"limit": {"context": to.context, "output": to.answer_tokens}} if to.context else {}
    if to.takes_images:
        model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    options = {"baseURL": f"{to.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}" if to.needs_key else "none"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {to.model: model}}
    return json.dumps({"model": f"{PROVIDER}/{to.model}", "provider": {PROVIDER: provider}}, indent=2) + "\n"


def _open_webui(to: Connection) -> str:
    return (
        _exports({"OPENAI_API_BASE_URL": f"{to.url}/v1"})
        + _export_of_key("OPENAI_API_KEY", to)
        + _exports({"ENABLE_OLLAMA_API": "false", "DEFAULT_MODELS": to.model})
    )


def _ollama(to: Connection) -> str:
    return _exports({"OLLAMA_HOST": to.url}) + (_export_of_key("OLLAMA_API_KEY", to) if to.needs_key else "")


class KnownClient(NamedTuple):
    settings: Callable[[Connection], str]
    how_to_use: str
    """Formatted with the model's name, quoted for a shell."""
    least_context: int = 0
    """Set for a coding agent, whose own prompt is long, and which needs tools."""


CLIENTS = {
    "claude": KnownClient(_claude, "Run these lines in a shell, and then `claude`.", 65536),
    "codex": KnownClient(_codex, "Put this in ~/.codex/config.toml, its first lines above any [table].", 32768),
    "opencode": KnownClient(_opencode, "Save this as opencode.json, in your project or in ~/.config/opencode.", 32768),
    "open-webui": KnownClient(
        _open_webui, "Set these before Open WebUI's first start. Later, use Admin Panel > Settings > Connections."
    ),
    "ollama": KnownClient(_ollama, "Run this in a shell, and then `ollama run {}`, or a program that uses Ollama."),
}
