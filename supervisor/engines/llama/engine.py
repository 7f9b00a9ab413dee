"""Runs llama-server: directly, with the flags that supervising needs, or inside a script that we cannot see into."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import msgspec
from anyio.from_thread import start_blocking_portal

from supervisor.core.crash import Cause, Crash
from supervisor.core.events import Event, WarningEvent
from supervisor.core.model_facts import ModelFacts
from supervisor.core.profile import Observed, Profile
from supervisor.core.sizes import CONTEXT_STEP
from supervisor.core.spec import PORT, PROFILE_ARGS, UnitSpec
from supervisor.core.unit import Definition
from supervisor.engines.base import Access, Engine, Unserved, UpstreamError
from supervisor.engines.flags import OFF, flag
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.build import Build, probe
from supervisor.engines.llama.cache_keeper import LlamaCacheKeeper
from supervisor.engines.llama.cache_key import cache_key
from supervisor.engines.llama.config_files import existing_config_files, read_config_files
from supervisor.engines.llama.downloads import OFFLINE, Downloads, only_downloading
from supervisor.engines.llama.dry_run import plan_dry_run
from supervisor.engines.llama.faults import fault_in
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.llama.model_facts import facts_from_flags, read_facts
from supervisor.engines.llama.routes import MODEL_ROUTES, access_to
from supervisor.engines.llama.size_lines import SCRATCH_PER_TOKEN
from supervisor.engines.llama.slots import Slots
from supervisor.engines.llama.unserved import ruled_out
from supervisor.engines.log import Log
from supervisor.engines.plan import CacheKeeper, Capabilities, DryRun, LaunchPlan, ProgressProbe
from supervisor.host.blocking import SLOW_DISK, HungError, in_thread
from supervisor.host.cache_store import UnitCache
from supervisor.host.file_problems import why_unreadable
from supervisor.host.gguf import MAGIC, parts_of
from supervisor.host.process import Command
from supervisor.host.stamps import head_of
from supervisor.host.upstream import LONGEST_SOCKET_PATH, Upstream, dig

SET_BY_US = (f.HOST, f.PORT, f.API_PREFIX, f.SSL_KEY, f.SSL_CERT, f.LOG_DISABLE)
OTHER_FILES = (f.API_KEY_FILE, f.LORA, flag("--control-vector"), f.TEMPLATE_FILE)
"""Besides the models, the files without which the server exits."""
NO_TUNNEL = "--connect cannot be used: its tunnel would lead clients around the supervisor"
IS_A_ROUTER = "with no model of its own, llama-server is a router, whose models need a unit each"
SLOT_COUNTERS = ("id_task", "next_token", "n_prompt_tokens_processed")
SLOWEST_PREFILL = 4.0
"""Tokens a second, until a speed has been seen."""


class LlamaEngine(Engine):
    program = "llama-server"
    default_stall = 120.0
    tool_paths = ("/tools", "/cors-proxy")
    accepts_while_busy = True
    stops_on_hang_up = True
    serves_any_api = False
    has_resumable_streams = True

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self.launcher = self.command.launcher
        self._config_files = existing_config_files(self.command.env) if self.launcher else []
        if self._config_files and not self._reads_config_files():
            self._config_files = []
        self.flags = LlamaFlags(self.command.args, self.command.env, read_config_files(self._config_files))
        self.effective_flags = replace(self.flags, env={**self.flags.env, **self.command.assigned})
        """With the variables that the command sets, as in `env HF_HOME=/srv llama-server`."""
        self.downloads = Downloads(self.command, self.effective_flags if self.launcher else LlamaFlags([]))
        self.to_download = self.downloads.names
        general = msgspec.structs.replace(self.traits, adjustable=self.takes_a_profile, loses_last_lines=True)
        self.traits = self.flags.traits(general)
        if self.command.is_container:
            self.traits = msgspec.structs.replace(self.traits, workers=())  # its addresses may mean nothing out here
        has_dry_run = bool(self.launcher) and not self.flags.has(f.RPC)
        self.traits = msgspec.structs.replace(self.traits, has_dry_run=has_dry_run, scratch_per_token=SCRATCH_PER_TOKEN)
        if self.traits.gpus == () and spec.gpus is None:
            self.command.hide_gpus()
        self.allows_open_tools = self.flags.has(f.ALLOW_OPEN_TOOLS)
        shows_key = self.flags.in_args(f.API_KEY) or self.flags.in_env(f.API_KEY) or self.flags.in_args(f.API_KEY_FILE)
        self.has_hidden_key = not shows_key and (self.flags.has(f.API_KEY) or self.flags.has(f.API_KEY_FILE))

    def notes(self, *, has_config_file: bool = True) -> list[str]:
        notes = super().notes()
        if not self.launcher:
            notes.append("a server inside a script or container keeps no cache, and is measured by the GPU's change")
            if not self.traits.adjustable:
                notes.append(f"without {PROFILE_ARGS} in the command, it cannot fall back to a smaller profile")
            return notes
        if self.flags.has(f.CONNECT):
            notes.append(NO_TUNNEL)
        if self.spec.keep_cache and self.flags.has(f.SLOT_SAVE_PATH):
            notes.append("with a --slot-save-path of your own, the supervisor does not keep the cache over a swap")
        if not has_config_file:
            return notes
        if ignored := [each.name for each in SET_BY_US if self.flags.value(each) not in (None, PORT)]:
            notes.append(f"{', '.join(ignored)}: ignored, since clients reach the unit at [server] listen")
        if self.flags.has(f.API_KEY) or self.flags.has(f.API_KEY_FILE):
            notes.append("--api-key guards only the server's private address; clients are checked by [server] api_keys")
        known = (self.spec.name, self.spec.model, *self.spec.aliases)
        if unknown := [name for name in self.flags.items(f.ALIAS) if name not in known]:
            notes.append(f"clients cannot ask for {', '.join(unknown)}, which only --alias has; add it to `aliases`")
        if self._is_router and (preset := self.flags.value(f.MODELS_PRESET)):
            notes.append(f"{IS_A_ROUTER}; `supervisorctl import {shlex.quote(preset)}` writes them")
        elif self._is_router and not self.is_a_script():
            notes.append(IS_A_ROUTER)
        return notes

    @property
    def _is_router(self) -> bool:
        return not (self.to_download or self.effective_flags.has(f.MODEL))

    def offers_unguarded_tools(self) -> bool:
        """Whether the command turns on tools, such as a shell, that must not face the network without a key."""
        # A shell takes its whole script as one word.
        words = self.flags.args if self.launcher else [part for word in self.flags.args for part in word.split()]
        flags = replace(self.flags, args=words)
        return flags.has_tools and not flags.has(f.ALLOW_OPEN_TOOLS)

    def files(self) -> list[Path]:
        return super().files() + self._config_files

    def definition(self) -> Definition:
        downloaded = self.downloads.fingerprint() if self.to_download else ""
        return msgspec.structs.replace(super().definition(), downloaded=downloaded)

    def model_files(self) -> list[Path]:
        named = [self.flags.value(each) for each in (f.MODEL, f.DRAFT_MODEL, f.MMPROJ)] + [*self.flags.items(f.SHARDS)]
        return [part for name in named if name and self.launcher for part in parts_of(self.command.resolve(name))]

    def model_facts(self) -> ModelFacts:
        return facts_from_flags(self.effective_flags)

    def read_model_facts(self) -> ModelFacts:
        if not (model := self.main_model()) or self.is_a_script():
            return self.model_facts()
        return read_facts(self.downloads.as_local_files(), model, self.command.resolve)

    def main_model(self) -> Path | None:
        """The model's first file, be it in the download cache. None if it is not there, or not known. Reads files."""
        file = self.downloads.main_model()
        return file if file and not any(map(why_unreadable, parts_of(file))) else None

    def file_problems(self) -> list[str]:
        excused = {f"the file {why_unreadable(file)}" for file in self.downloads.replaced_files()}
        names = [name for each in OTHER_FILES for name in self.flags.in_args(each) if self.launcher and "," not in name]
        others = [f"the file {why}" for name in names if (why := why_unreadable(self.command.resolve(name)))]
        return [problem for problem in super().file_problems() if problem not in excused] + others

    def certain_problems(self) -> tuple[str, ...]:
        """A failed download often leaves a web page under the model's name."""
        if (problems := super().certain_problems()) or self.to_download or self.is_a_script():
            return problems
        is_no_model = (model := self.main_model()) and head_of(model, len(MAGIC)) != MAGIC
        return (f"the file {model} is not a GGUF file",) if is_no_model else ()

    def keys(self) -> list[str]:
        """The API keys that the server will ask for, from its flags, its variables and its config files."""
        files = [self.command.resolve(name) for name in self.flags.values_everywhere(f.API_KEY_FILE)]
        texts = [file.read_text(encoding="utf-8-sig") for file in files if self.launcher or file.exists()]
        lines = [line.strip() for text in texts for line in text.splitlines()]
        return self.flags.items(f.API_KEY) + [line for line in lines if line and not line.startswith("#")]

    def plan(self, profile: Profile, socket: Path, cache: UnitCache | None) -> LaunchPlan:
        fallback_args, log = self.command.fallback_args(profile), LlamaLog()
        if self.launcher:
            flags = self.flags.in_profile(profile).plus(*fallback_args)
            # What the command downloads has been fetched, and a newer revision must not come while it holds a GPU.
            offline = bool(self.to_download) and not self.downloads.has_settings_from_hub()
            plan = self._plan_direct(flags, log, socket, cache, offline=offline)
        else:
            changes = LlamaFlags([]).in_profile(profile, script=self.flags).plus(*fallback_args)
            plan = self.plan_on_a_port(self.spec.command, log, changes.args)
            plan = replace(plan, capabilities=self._declared_capabilities)
        progress = _SlotProgress(log.observed, self.flags.number(f.BATCH) or f.DEFAULT_BATCH)
        return replace(plan, key=next(iter(self.keys()), plan.key), progress=progress)

    def dry_run(self) -> DryRun:
        if problems := self.file_problems():
            raise ValueError(problems[0])
        if not self.main_model() or self.downloads.has_settings_from_hub():
            raise ValueError("its model has not been downloaded, or is chosen by a preset")
        server = replace(self._bare_server(), env=self.effective_flags.env)
        if not probe(server).can_fit:
            raise ValueError("its build has no dry run")
        return plan_dry_run(server, self.downloads.as_local_files())

    def flags_for(self, profile: Profile) -> str:
        added = shlex.join(LlamaFlags([]).in_profile(profile, script=self.flags).args)
        in_the_way = (each.name for each in f.PLACEMENT if each is not f.GPU_LAYERS and self.flags.has(each))
        return f"{added} and no {', '.join(removed)}" if profile.offload and (removed := list(in_the_way)) else added

    def plan_download(self, socket: Path, *, offline: bool) -> LaunchPlan:
        """For a server that sees no GPU, and is to be ended when it opens its model."""
        flags, hidden = only_downloading(self.flags)
        plan = self._plan_direct(flags, LlamaLog(), socket, None, offline=offline)
        argv = [word for word in plan.command.argv if word.partition("=")[0] not in hidden]
        return replace(plan, command=replace(plan.command, argv=argv))

    def build(self) -> Build:
        """A build that says nothing of itself if the program cannot be run."""
        with suppress(OSError):
            return probe(self._bare_server())
        return Build()

    def _reads_config_files(self) -> bool:
        """Every unit waits for this. So a program on a slow disk is taken to, and is asked again before its start."""
        program = self.command.executable
        with suppress(HungError), start_blocking_portal() as own_loop:
            own_loop.call(in_thread, f"the disk with {program}", partial(self.command.locate, program), SLOW_DISK)
            return self.build().reads_config_files
        return True

    def _bare_server(self) -> Command:
        if not (binary := self.command.locate(self.command.executable)):
            raise FileNotFoundError(self.command.why_not_found(self.command.executable))
        return Command([str(binary.absolute()), *self.command.subcommand], self.command.env, self.spec.cwd)

    def _plan_direct(
        self, flags: LlamaFlags, log: LlamaLog, socket: Path, cache: UnitCache | None, *, offline: bool
    ) -> LaunchPlan:
        if flags.has(f.CONNECT):
            raise ValueError(NO_TUNNEL)
        build, observed, keeper = probe(self._bare_server()), log.observed, CacheKeeper()
        honoured = replace(flags, env={name: value for name, value in flags.env.items() if name in build.variables})
        observed.can_fit = build.can_fit
        observed.has_cache_ram = "--cache-ram" in build.flags and flags.number(f.CACHE_RAM) != 0
        hides_slots = _hides_slots(flags) or (build.hides_slots and not flags.has(f.SLOTS))
        capabilities = _capabilities(honoured, hides_slots=hides_slots, metrics_wake=not build.is_1_0_or_later)
        if not self.is_a_script():
            capabilities = replace(capabilities, has_own_grammar=any(map(flags.has, f.GRAMMARS)))
        flags = flags.without(*SET_BY_US, f.NO_SLOTS)
        for configured in filter(flags.has, (f.API_PREFIX, f.SSL_KEY, f.SSL_CERT)):
            flags = flags.setting(configured, "")
        if hides_slots and not flags.has(f.SLOTS):
            flags = flags.plus(f.SLOTS.name)
        can_save = "--slot-save-path" in build.flags and not honoured.has(f.SLOT_SAVE_PATH)
        if cache and self.spec.keep_cache and can_save and cache.store.size and cache.store.writes_a_day:
            keeper = LlamaCacheKeeper(cache, log, build, cache_key(self, flags), self.stall)
            flags = flags.setting(f.SLOT_SAVE_PATH, cache.folder)
            if f.KEEP_IDLE_SLOTS in build.flags and not cache.manifest.is_saving_off:
                flags = flags.plus(f.KEEP_IDLE_SLOTS)  # or any request moves them to RAM, where they cannot be saved
        if build.traces_without_prompts and not (honoured.has(f.VERBOSITY) or flags.has(f.VERBOSE)):
            flags = flags.setting(f.VERBOSITY, 4)
        if offline and OFFLINE.name in build.flags:
            flags = flags.without(OFFLINE).plus(OFFLINE.name)
        private = build.has_unix_sockets and len(bytes(socket)) <= LONGEST_SOCKET_PATH
        flags = flags.plus("--host", str(socket)) if private else flags.plus("--host", "127.0.0.1", "--port", PORT)
        # The server takes the blanks, byte order mark and carriage returns of a key file for part of the key.
        key_env = {} if self.flags.has(f.API_KEY) else dict(zip(f.API_KEY.variables, self.keys(), strict=False))
        plan = self.plan_on_a_port([*self.launcher, *flags.args], log, env={**flags.env, **key_env})
        address = socket if private else plan.address
        return replace(plan, address=address, capabilities=capabilities, cache_keeper=keeper)

    @cached_property
    def _declared_capabilities(self) -> Capabilities:
        """What the flags say, with nothing known of the build."""
        return _capabilities(self.flags, hides_slots=_hides_slots(self.flags))

    def access(self, method: str, path: str) -> Access:
        return Access.FORBIDDEN if self._declared_capabilities.is_private(path) else access_to(method, path)

    def why_unserved(self, path: str) -> Unserved | None:
        fallback_args = (arg for fallback in self.spec.fallbacks or () for arg in fallback.args)
        return ruled_out(self.spec.name, self.effective_flags.plus(*fallback_args), path) if self.launcher else None

    def may_serve_more(self) -> bool:
        flags, model = self.effective_flags, self.main_model()
        may_have_preset = flags.has(f.HF_REPO) and (not model or self.downloads.has_settings_from_hub())
        turns_embeddings_on = bool(model and b".decision.type" in head_of(model))
        is_decided_elsewhere = self._is_router or may_have_preset or turns_embeddings_on or self.is_a_script()
        return is_decided_elsewhere or not self.build().refuses_by_its_flags

    def runs_the_model(self, path: str) -> bool:
        return path.endswith(MODEL_ROUTES)

    def error_in(self, status: int, body: bytes) -> UpstreamError | None:
        return fault_in(status, body)

    def reason_to_kill(self, log: Log) -> Crash | None:
        if log.crashes.broken:
            return Crash(Cause.CRASH_OTHER, evidence=("its log says that it cannot go on",))
        return log.observed.missing_worker

    async def inspect(self, upstream: Upstream, profile: Profile, observed: Observed) -> list[Event]:
        _, props = await upstream.ask("/props")
        observed.props = props if isinstance(props, dict) and "error" not in props else None
        context = dig(props, "default_generation_settings", "n_ctx")
        observed.served_context = context if isinstance(context, int) and context > 0 else None
        slots = dig(props, "total_slots")
        observed.slots = slots if isinstance(slots, int) and slots > 0 else None
        if self.launcher and self.flags.context_shares == 1 and (observed.slots or 1) > 1:
            observed.shared_cells = observed.total_context or observed.served_context
        observed.takes_images = dig(props, "modalities", "vision")
        if profile.on_cpu:
            message = "the whole model runs on the CPU, because the GPU had no room for it; free some GPU memory"
            return [WarningEvent(code="cpu_offload", message=message)] if not self.traits.workers else []
        if profile.context and (observed.served_context or 0) >= profile.context + CONTEXT_STEP:
            message = f"its context should be lowered to {profile.context}, but is {context}"
            return [WarningEvent("profile_ignored", f"{message}; put {PROFILE_ARGS} after its other flags")]
        return []


def _hides_slots(flags: LlamaFlags) -> bool:
    return flags.has(f.NO_SLOTS) or flags.value(f.SLOTS) in OFF


def _capabilities(flags: LlamaFlags, *, hides_slots: bool, metrics_wake: bool = True) -> Capabilities:
    """We turn /slots on whatever the command says, and saved caches are ours unless it has a folder of its own."""
    private = {"/slots": hides_slots, "/slots/*": not flags.has(f.SLOT_SAVE_PATH)}
    return Capabilities(
        continues_answers=True,
        answer_limit=max(flags.number(f.PREDICT) or 0, 0) or None,
        uses_mtp=any("mtp" in kinds for kinds in flags.values(f.SPECULATION)),
        woken_by=("/slots", "/metrics") if metrics_wake else ("/slots",),
        private_routes=tuple(route for route, is_private in private.items() if is_private),
    )


@dataclass
class _SlotProgress(ProgressProbe):
    observed: Observed
    batch: int

    async def counters(self, upstream: Upstream) -> tuple[object, ...] | None:
        if (slots := await Slots(upstream).read()) is None:
            return None
        return tuple([slot.get(key) for key in SLOT_COUNTERS] for slot in slots if slot.get("is_processing"))

    def longest_silence(self) -> float:
        """One batch of a prefill, at a fraction of the speed last seen: it slows as the context fills."""
        speed = self.observed.prefill_speed / 4 if self.observed.prefill_speed else SLOWEST_PREFILL
        return min(self.observed.prompt_tokens or self.batch, self.batch) / speed
