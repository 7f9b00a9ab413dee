"""Runs llama-server: directly, with the flags that supervising needs, or inside a script that we cannot see into."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from supervisor.core.crash import Cause, Crash
from supervisor.core.events import Event, WarningEvent
from supervisor.core.fallback import CONTEXT_STEP
from supervisor.core.profile import Observed, Profile
from supervisor.core.spec import PORT, PROFILE_ARGS, UnitSpec
from supervisor.engines.base import Access, Continues, Engine, Objection, Plan
from supervisor.engines.cache_keeper import CacheKeeper
from supervisor.engines.flags import OFF
from supervisor.engines.launcher import CONTAINER_RUNTIMES
from supervisor.engines.llama import flags as f
from supervisor.engines.llama.build import Build, probe, probe_blocking
from supervisor.engines.llama.cache_keeper import LlamaCacheKeeper
from supervisor.engines.llama.cache_key import cache_key
from supervisor.engines.llama.config_files import existing_config_files, read_config_files
from supervisor.engines.llama.faults import fault_in
from supervisor.engines.llama.flags import LlamaFlags
from supervisor.engines.llama.log import LlamaLog
from supervisor.engines.llama.slots import Slots
from supervisor.engines.log import Log
from supervisor.host.cache_dir import CacheDir
from supervisor.host.gguf import parts_of
from supervisor.host.gpu.visible import VISIBLE_DEVICES
from supervisor.host.process import Command
from supervisor.host.upstream import LONGEST_SOCKET_PATH, Upstream, dig

OURS_TO_SET = (f.HOST, f.PORT, f.API_PREFIX, f.SSL_KEY, f.SSL_CERT, f.LOG_DISABLE)
NO_TUNNEL = "--connect cannot be used: its tunnel would lead clients around the supervisor"
SLOT_COUNTERS = ("id_task", "next_token", "n_prompt_tokens_processed")
SLOWEST_PREFILL = 4.0
"""Tokens a second, until a speed has been seen."""


class LlamaEngine(Engine):
    program = "llama-server"
    default_stall = 120.0
    tool_paths = ("/tools", "/cors-proxy")
    woken_by: tuple[str, ...] = ("/slots", "/metrics")

    def __init__(self, spec: UnitSpec) -> None:
        super().__init__(spec)
        self._config_files = existing_config_files(self.env) if self.launcher else []
        if self._config_files and not self.build_blocking().reads_config_files:
            self._config_files = []
        self.flags = LlamaFlags(spec.command[len(self.launcher) :], self.env, read_config_files(self._config_files))
        self.traits = self.flags.traits(msgspec.structs.replace(self.traits, adjustable=self.takes_a_profile))
        if not self.launcher and (spec.stop_command or CONTAINER_RUNTIMES & {Path(word).name for word in spec.command}):
            self.traits = msgspec.structs.replace(self.traits, workers=())  # its addresses may mean nothing out here
        if self.traits.gpus == () and spec.gpus is None:
            self.keep_off_the_gpus()
        self._hides_slots = self.flags.has(f.NO_SLOTS) or self.flags.value(f.SLOTS) in OFF
        self._has_own_slot_files = self.flags.has(f.SLOT_SAVE_PATH)
        self.allows_open_tools = self.flags.has(f.ALLOW_OPEN_TOOLS)
        shows_key = self.flags.in_args(f.API_KEY) or self.flags.in_env(f.API_KEY) or self.flags.in_args(f.API_KEY_FILE)
        self.has_hidden_key = not shows_key and (self.flags.has(f.API_KEY) or self.flags.has(f.API_KEY_FILE))
        if not (self.flags.has(f.GRAMMAR) or self.flags.has(f.NO_PREFILL)):
            self.continues = Continues.PLAIN_TEXT
        self.uses_mtp = any("mtp" in kinds for kinds in self.flags.values(f.SPECULATION))
        limit = self.flags.number(f.PREDICT)
        self.answer_limit = limit if limit and limit > 0 else None

    def notes(self) -> list[str]:
        notes = super().notes()
        if not self.launcher:
            notes.append("a script or container is opaque: it keeps no cache, and is measured by the GPU's change")
            if not self.traits.adjustable:
                notes.append(f"without {PROFILE_ARGS} in the command, it cannot fall back to a smaller profile")
            return notes
        if self.flags.has(f.CONNECT):
            notes.append(NO_TUNNEL)
        if self.spec.keep_cache and self._has_own_slot_files:
            notes.append("with a --slot-save-path of your own, the supervisor does not keep the cache over a swap")
        return notes

    def overruled(self) -> list[str]:
        if not self.launcher:
            return []
        notes = []
        if ignored := [each.name for each in OURS_TO_SET if self.flags.value(each) not in (None, PORT)]:
            notes.append(f"{', '.join(ignored)}: ignored, since clients reach the unit at [server] listen")
        if self.flags.has(f.API_KEY) or self.flags.has(f.API_KEY_FILE):
            notes.append("--api-key guards only the server's private address; clients are checked by [server] api_keys")
        return notes

    def offers_unguarded_tools(self) -> bool:
        """Whether the command turns on tools, such as a shell, that must not face the network without a key."""
        # A shell takes its whole script as one word.
        words = self.flags.args if self.launcher else [part for word in self.flags.args for part in word.split()]
        flags = replace(self.flags, args=words)
        return flags.has_tools and not flags.has(f.ALLOW_OPEN_TOOLS)

    def files(self) -> list[Path]:
        return super().files() + self._config_files

    def model_files(self) -> list[Path]:
        named = [self.flags.value(each) for each in (f.MODEL, f.DRAFT_MODEL, f.MMPROJ)] + [*self.flags.items(f.SHARDS)]
        return [part for name in named if name and self.launcher for part in parts_of(self.resolve(name))]

    def keys(self) -> list[str]:
        """Those that the server will ask for, from its flags, its variables and its config files."""
        files = [self.resolve(name) for name in self.flags.values_everywhere(f.API_KEY_FILE)]
        texts = [file.read_text(encoding="utf-8-sig") for file in files if self.launcher or file.exists()]
        lines = [line.strip() for text in texts for line in text.splitlines()]
        return self.flags.items(f.API_KEY) + [line for line in lines if line and not line.startswith("#")]

    async def plan(self, profile: Profile, socket: Path, cache_dir: CacheDir | None) -> Plan:
        fallback_args, key = self.fallback_args(profile), next(iter(self.keys()), None)
        if self.launcher:
            plan = await self._plan_direct(self.flags.in_profile(profile).plus(*fallback_args), socket, cache_dir)
        else:
            changes = LlamaFlags([]).in_profile(profile, script=self.flags).plus(*fallback_args)
            plan = self.on_a_port(self.spec.command, LlamaLog(), changes.args)
        env = dict(plan.command.env) | ({VISIBLE_DEVICES: ""} if profile.on_cpu else {})
        if key and self.launcher and not self.flags.has(f.API_KEY):
            # The server takes the blanks, byte order mark and carriage returns of a key file for part of the key.
            env[f.API_KEY.variables[0]] = key
        return replace(plan, command=replace(plan.command, env=env), key=key or plan.key)

    async def build(self) -> Build:
        return await probe(self._bare_server())

    def build_blocking(self) -> Build:
        """A build that says nothing of itself if the program cannot be run."""
        with suppress(OSError):
            return probe_blocking(self._bare_server())
        return Build(frozenset(), has_unix_sockets=False)

    def _bare_server(self) -> Command:
        if not (binary := self.locate(self.executable)):
            raise FileNotFoundError(f"the program {self.executable} was not found")
        return Command([str(binary.absolute()), *self.subcommand], self.env, self.spec.cwd)

    async def _plan_direct(self, flags: LlamaFlags, socket: Path, cache_dir: CacheDir | None) -> Plan:
        if flags.has(f.CONNECT):
            raise ValueError(NO_TUNNEL)
        build = await self.build()
        honoured = replace(flags, env={name: value for name, value in flags.env.items() if name in build.variables})
        self._has_own_slot_files = honoured.has(f.SLOT_SAVE_PATH)
        log = LlamaLog()
        log.observed.can_fit, log.observed.has_cache_ram = "--fit" in build.flags, "--cache-ram" in build.flags
        log.observed.has_cache_ram &= flags.number(f.CACHE_RAM) != 0
        if build.traces_without_prompts and self.continues is Continues.PLAIN_TEXT:
            self.continues = Continues.ANY_TEXT
        if build.is_1_0_or_later:
            self.woken_by = ("/slots",)
        flags, cache_keeper = flags.without(*OURS_TO_SET, f.NO_SLOTS), CacheKeeper()
        for configured in filter(flags.has, (f.API_PREFIX, f.SSL_KEY, f.SSL_CERT)):
            flags = flags.setting(configured, "")
        if (build.hides_slots or self._hides_slots) and not flags.has(f.SLOTS):
            flags, self._hides_slots = flags.plus(f.SLOTS.name), True
        if cache_dir and self.spec.keep_cache and not self._has_own_slot_files and "--slot-save-path" in build.flags:
            cache_keeper = LlamaCacheKeeper(
                cache_dir,
                log.observed,
                cache_key(self, flags),
                shares_cells=flags.context_shares == 1,
                stall=self.stall,
            )
            flags = flags.setting(f.SLOT_SAVE_PATH, cache_dir.folder)
        if build.traces_without_prompts and not (honoured.has(f.VERBOSITY) or flags.has(f.VERBOSE)):
            flags = flags.setting(f.VERBOSITY, 4)
        private = build.has_unix_sockets and len(bytes(socket)) <= LONGEST_SOCKET_PATH
        flags = flags.plus("--host", str(socket)) if private else flags.plus("--host", "127.0.0.1", "--port", PORT)
        plan = self.on_a_port([*self.launcher, *flags.args], log)
        env = {name: value for name, value in plan.command.env.items() if name in flags.env or name not in self.env}
        return Plan(replace(plan.command, env=env), socket if private else plan.address, log, cache_keeper=cache_keeper)

    def access(self, method: str, path: str) -> Access:
        """We need the slots whatever the command says, and the saved caches are ours."""
        is_ours = path.startswith("/slots/") and not self._has_own_slot_files
        if is_ours or (path == "/slots" and self._hides_slots):
            return Access.FORBIDDEN
        opens_its_page = path in ("/", "/index.html")
        return Access.LOOK if method in ("GET", "HEAD") and not opens_its_page else Access.WORK

    def objection(self, status: int, body: bytes) -> Objection | None:
        return fault_in(status, body)

    def reason_to_kill(self, log: Log) -> Crash | None:
        if log.crashes.broken:
            return Crash(Cause.CRASH_OTHER, evidence=("its log says that it cannot go on",))
        return log.observed.missing_worker

    async def resumes_streams(self, upstream: Upstream) -> bool:
        status, _ = await upstream.ask("/v1/streams/lookup", {"conversation_ids": []})
        return status == 200

    async def work_done(self, upstream: Upstream) -> tuple[object, ...] | None:
        if (slots := await Slots(upstream).read()) is None:
            return None
        return tuple([slot.get(key) for key in SLOT_COUNTERS] for slot in slots if slot.get("is_processing"))

    def longest_silence(self, observed: Observed) -> float:
        """One batch of a prefill, at a fraction of the speed last seen: it slows as the context fills."""
        batch = self.flags.number(f.BATCH) or f.DEFAULT_BATCH
        speed = observed.prefill_speed / 4 if observed.prefill_speed else SLOWEST_PREFILL
        return min(observed.prompt_tokens or batch, batch) / speed

    async def inspect(self, upstream: Upstream, profile: Profile, observed: Observed) -> list[Event]:
        _, props = await upstream.ask("/props")
        observed.props = props if isinstance(props, dict) and "error" not in props else None
        context = dig(props, "default_generation_settings", "n_ctx")
        observed.served_context = context if isinstance(context, int) and context > 0 else None
        observed.takes_images = dig(props, "modalities", "vision")
        if profile.on_cpu:
            message = "the whole model runs on the CPU, because the GPU had no room for it"
            return [WarningEvent(code="cpu_offload", message=message)] if not self.traits.workers else []
        if profile.context and (observed.served_context or 0) >= profile.context + CONTEXT_STEP:
            message = f"the profile asks for a context of {profile.context}, but the server has {context}"
            return [
                WarningEvent(code="profile_ignored", message=f"{message}; put {PROFILE_ARGS} after its other flags")
            ]
        return []
