"""Converts a whole llama-swap config: units, aliases, groups, and warnings about what is left out."""

from collections.abc import Callable
from functools import partial

from supervisor.config.generated import GeneratedConfig, Keys
from supervisor.config.secrets import problem_with_keys
from supervisor.config.swap.document import ExpansionBudget, read_document
from supervisor.config.swap.models import model_keys, peer_units
from supervisor.config.swap.section import Macros, Section

FindUnits = Callable[[list[str], str], list[Keys]]

DEFAULT_GROUP = "one-at-a-time"
_UNSUPPORTED_KEYS = {
    "matrix": "measured memory decides which units run together",
    "profiles selectors": "give a unit the name as one of its aliases",
    "healthCheckTimeout unloadTimeout timeouts": "see stall, deadline and queue_timeout",
    "startPort": "units get private addresses",
    "sendLoadingState": "a waiting stream gets keep-alive comments",
    "globalConcurrencyLimit": "max_requests is for each unit",
    "security": "see allowed_origins",
    "logLevel logTimeFormat logToStdout logRequests": "the log has no settings in the config",
    "store metricsMaxInMemory captureBuffer performance ui": "see history_age and history_size",
    "upstream compat": "a unit's kind decides which requests wake it",
    "context reranker": "the unit's command decides that",
}
_REASONS = {key: f"it has no equivalent; {why}" for keys, why in _UNSUPPORTED_KEYS.items() for key in keys.split()}
_REASONS["groups"] = "the matrix is in use"


def import_swap(content: bytes) -> GeneratedConfig:
    """Raises ValueError, which names the key."""
    document = read_document(content)
    if not (isinstance(document, dict) and (document.get("models") or document.get("peers"))):
        raise ValueError('it has neither "models" nor "peers", so it is not a llama-swap config')
    source, config = Section(document, "", Macros({}, ExpansionBudget("macros"))), GeneratedConfig()
    source.define_macros()
    if api_keys := source.texts("apiKeys"):
        if problem := problem_with_keys(api_keys):
            raise ValueError(f"apiKeys: {problem}")
        config.server["admin_keys"] = api_keys
    if source.flag("includeAliasesInList"):
        config.server["list_aliases"] = True
    _add_units(source, config)
    units, routing = partial(_find, config.resolve_aliases(), config), source.section("routing")
    _apply_preload(source, units)
    _apply_priorities(routing.section("scheduler"), units, config)
    _apply_groups(source, routing.section("router"), units, config)
    for place, key in source.unread_keys():
        config.warn(f"left out, since {_REASONS.get(key, 'the key is unknown')}", place)
    return config


def _add_units(source: Section, config: GeneratedConfig) -> None:
    global_ttl = source.number("globalTTL")
    for name, model in source.sections("models").items():
        config.units[name] = model_keys(name, model, global_ttl, config.warn)
    for peer_name, peer in source.sections("peers").items():
        for name, keys in peer_units(peer_name, peer, config.warn):
            if config.units.setdefault(name, keys) is not keys:
                config.warn(f"left out {name}, since a model has that name", peer.place)


def _find(named: dict[str, Keys], config: GeneratedConfig, names: list[str], place: str) -> list[Keys]:
    for name in names:
        if name not in named:
            config.warn(f"left out {name}, since no model has that name", place)
    return [named[name] for name in names if name in named]


def _apply_preload(source: Section, units: FindUnits) -> None:
    startup = source.section("hooks").section("on_startup")
    for keys in units(startup.texts("preload"), f"{startup.place}.preload"):
        keys["preload"] = True


def _apply_priorities(scheduler: Section, units: FindUnits, config: GeneratedConfig) -> None:
    scheduler.text("use")  # fifo is the only one
    priorities = scheduler.section("settings").section("fifo").section("priority")
    for name in priorities.names():
        priority = priorities.number(name)
        for keys in units([name], priorities.place):
            keys["priority"] = priority
            config.warn("priority now orders evictions, and does not order the queue", priorities.place)


def _apply_groups(source: Section, router: Section, units: FindUnits, config: GeneratedConfig) -> None:
    settings, use = router.section("settings"), router.text("use")
    if use == "matrix" or "matrix" in source or (not use and "matrix" in settings):
        return
    groups = source.sections("groups") | settings.sections("groups")
    members = {name: units(group.texts("members"), group.place) for name, group in groups.items()}
    grouped = {id(keys) for listed in members.values() for keys in listed}
    others = [keys for keys in config.units.values() if id(keys) not in grouped and keys.get("kind") != "remote"]
    for name, group in groups.items():
        _apply_group(name, group, members[name], config)
        if group.flag("exclusive", default=True) and (others or len(groups) > 1):
            config.warn("it is no longer exclusive; other units stay loaded if there is room", group.place)
    if len(others) > 1:
        for keys in others:
            keys["group"] = DEFAULT_GROUP
    if others and groups:
        config.warn("models in no group no longer unload the groups; those stay loaded if there is room")


def _apply_group(name: str, group: Section, members: list[Keys], config: GeneratedConfig) -> None:
    swaps, persists = group.flag("swap", default=True) and len(members) > 1, group.flag("persistent")
    for keys in members:
        if swaps:
            keys["group"] = name
        if persists and (swaps or keys.get("idle") != "never"):
            keys.setdefault("priority", 1)
            config.warn("a pinned unit would neither swap nor idle, so persistent became a priority", group.place)
        elif persists:
            keys["pinned"] = True
