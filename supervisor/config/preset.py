"""Converts the preset of llama-server's router to a unit for each section, with the flags that the router would give.

Whether a key is a switch, and how it is turned off, differs between builds. So the server's --help is read.
"""

import os
import re
from collections.abc import Iterator

from supervisor.config.generated import GeneratedConfig, Keys
from supervisor.config.shell import read_words
from supervisor.core.spec import UnitSpec
from supervisor.engines.command import find_program
from supervisor.engines.flags import OFF, ON, Flag, flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.build import Build
from supervisor.engines.llama.downloads import DOCKER_REPO, MODEL_URL, presets_in
from supervisor.engines.llama.engine import LlamaEngine
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.ini import FOR_ALL, UNNAMED, read_ini
from supervisor.engines.llama.replacements import LOAD_MODES, replacement

_PRELOAD = "load-on-startup"
_SLEEP_WHEN_IDLE = flag("--sleep-idle-seconds")
_NOT_FOR_A_UNIT = {
    r"api-key(-file)?": "clients are checked by [server] api_keys",
    r"ssl-.*": "TLS is set by [server] tls_cert and tls_key",
    r"models-.*|connect(-code)?|mcp-servers-.*": "the router does not pass it on to a model either",
    r"stop-timeout|dedup-cache-models": "it has no equivalent",
}
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(?::[\w.-]+)?")


def import_preset(content: bytes, server: str) -> GeneratedConfig:
    """Raises ValueError."""
    try:
        sections = read_ini(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    for entries in sections.values():
        entries.pop("version", None)
    if not sections[UNNAMED]:
        del sections[UNNAMED]
    for_all = sections.pop(FOR_ALL, {})
    if not sections:
        raise ValueError("it is a preset of llama-server, but has no [section] for a model")
    launcher, config = read_words(server, os.environ), GeneratedConfig()
    build = _build_of(launcher)
    shared = dict(_settings(for_all, build, config))
    for name, entries in sections.items():
        settings = shared | dict(_settings(entries, build, config))
        flags = LlamaFlags([word for option, value in settings.items() for word in _as_words(option, value)])
        if not _names_a_model(flags) and _HUB_NAME.fullmatch(name):
            flags = flags.setting(f.HF_REPO, name)  # the router finds such a name in its download cache
        keys = _unit_keys(name, launcher, flags)
        if (for_all | entries).get(_PRELOAD) in ON:
            keys["preload"] = True
        if _names_a_model(flags):
            config.units[name] = keys
        else:
            config.commented_out[name] = keys
            config.warn("commented out until you add -m: the router finds the file in --models-dir", f"[{name}].model")
    config.resolve_aliases()
    if not config.units:
        raise ValueError("no section has a model; for those of the router's --models-dir, set [server] models_dir")
    return config


def _build_of(launcher: list[str]) -> Build:
    is_a_server = launcher and find_program(launcher, "llama-server") is not None
    build = LlamaEngine(UnitSpec("", command=tuple(launcher))).build() if is_a_server else Build()
    if not build.flags:
        raise ValueError("a preset's keys are looked up in llama-server's --help; name that program with --server PATH")
    return build


def _settings(entries: dict[str, str], build: Build, config: GeneratedConfig) -> Iterator[tuple[Flag, str]]:
    """A switch's value becomes "on" or "off"."""
    for key, value in entries.items():
        option = next((each for each in build.options if key in each.config_keys + each.negating_config_keys), None)
        if reason := _why_not_for_a_unit(option.spellings[-1].lstrip("-") if option else key):
            config.warn(f"left out, since {reason}", key)
        elif option and option.takes_value:
            if value.startswith(("'", '"')):
                config.warn("its quotes are part of the value, as they are in the router", key)
            yield option, value
        elif option:
            if value not in ON + OFF:
                config.warn("neither true nor false, so it turns the setting on, as it does in the router", key)
            yield option, "off" if value in (ON if key in option.negating_config_keys else OFF) else "on"
        elif key != _PRELOAD:
            meant = f"--no-{key}" if value in OFF and f"--no-{key}" in LOAD_MODES else f"--{key}"
            config.warn(f"left out, since this llama-server has no such flag. {replacement(meant, build)}", key)


def _why_not_for_a_unit(name: str) -> str | None:
    return next((reason for names, reason in _NOT_FOR_A_UNIT.items() if re.fullmatch(names, name)), None)


def _as_words(option: Flag, value: str) -> list[str]:
    """Of several spellings, the last is the long one."""
    if option.takes_value:
        return [option.spellings[-1], value]
    return list(option.spellings[-1:] if value == "on" else option.negations[-1:])


def _names_a_model(flags: LlamaFlags) -> bool:
    return any(map(flags.has, (f.MODEL, f.HF_REPO, MODEL_URL, DOCKER_REPO))) or bool(presets_in(flags))


def _unit_keys(name: str, launcher: list[str], flags: LlamaFlags) -> Keys:
    """With --alias, replies carry the section's name, as the router's do."""
    aliases = [alias for alias in dict.fromkeys([*flags.items(f.ALIAS), _as_the_router_lists(name)]) if alias != name]
    idle = flags.number(_SLEEP_WHEN_IDLE) or 0
    flags = flags.without(f.HOST, f.PORT, _SLEEP_WHEN_IDLE, f.ALIAS).plus("--alias", name)
    return {"command": [*launcher, *flags.args], "idle": f"{idle}s" if idle > 0 else "never", "aliases": aliases}


def _as_the_router_lists(name: str) -> str:
    """It takes what follows a colon for a quantization, so `org/model:ud-q4_k_xl` becomes `org/model:Q4_K_XL`."""
    model, colon, tag = name.rpartition(":")
    return f"{model}:{re.split('[-.]', tag)[-1].upper()}" if colon else name
