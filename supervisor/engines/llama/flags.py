"""What llama-server's flags mean for its size, and how a profile changes them."""

from typing import Self

from msgspec.structs import replace

from supervisor.core.profile import LARGEST_IMAGE, Profile, Traits
from supervisor.core.quantities import MIB
from supervisor.engines.flags import OFF, Flags, flag, switch
from supervisor.engines.llama.devices import FIRST_GPU, Devices

DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512
DEFAULT_FIT_CONTEXT = 4096

MODEL = flag("-m --model", "LLAMA_ARG_MODEL")
HF_REPO = flag("-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO")
HF_FILE = flag("-hff --hf-file", "LLAMA_ARG_HF_FILE")
ALIAS = flag("-a --alias", "LLAMA_ARG_ALIAS")
MODELS_PRESET = flag("--models-preset", "LLAMA_ARG_MODELS_PRESET")
DRAFT_MODEL = flag("-md --model-draft --spec-draft-model", "LLAMA_ARG_MODEL_DRAFT LLAMA_ARG_SPEC_DRAFT_MODEL")
SHARDS = flag("--shard --ple", "LLAMA_ARG_SHARD")
MMPROJ = flag("-mm --mmproj", "LLAMA_ARG_MMPROJ")
MMPROJ_URL = flag("-mmu --mmproj-url", "LLAMA_ARG_MMPROJ_URL")
MMPROJ_AUTO = switch("--mmproj-auto", "LLAMA_ARG_MMPROJ_AUTO", off="--no-mmproj --no-mmproj-auto")
MMPROJ_DEVICE = flag("-mmdev --mmproj-device", "MTMD_BACKEND_DEVICE")
MMPROJ_OFFLOAD = switch("--mmproj-offload", "LLAMA_ARG_MMPROJ_OFFLOAD", off="--no-mmproj-offload")
IMAGE_MIN_TOKENS = flag("--image-min-tokens", "LLAMA_ARG_IMAGE_MIN_TOKENS")
IMAGE_MAX_TOKENS = flag("--image-max-tokens", "LLAMA_ARG_IMAGE_MAX_TOKENS")

HOST = flag("--host", "LLAMA_ARG_HOST")
PORT = flag("--port", "LLAMA_ARG_PORT")
API_KEY = flag("--api-key", "LLAMA_API_KEY")
API_KEY_FILE = flag("--api-key-file", "LLAMA_ARG_API_KEY_FILE")
API_PREFIX = flag("--api-prefix", "LLAMA_ARG_API_PREFIX")
SSL_KEY = flag("--ssl-key-file", "LLAMA_ARG_SSL_KEY_FILE")
SSL_CERT = flag("--ssl-cert-file", "LLAMA_ARG_SSL_CERT_FILE")
VERBOSITY = flag("-lv --verbosity --log-verbosity", "LLAMA_LOG_VERBOSITY LLAMA_ARG_LOG_VERBOSITY")
VERBOSE = flag("-v --verbose --log-verbose", takes_value=False)
LOG_DISABLE = flag("--log-disable", takes_value=False)
CONNECT = flag("--connect", "LLAMA_ARG_CONNECT", takes_value=False)
PRESET_PORTS = {"--embd-gemma-": 8011, "--fim-qwen-": 8012, "--gpt-oss-": 8013, "--vision-gemma-": 8014}
"""A flag with one of these prefixes chooses a model and a port. --help does not mention the port."""

TOOLS = (
    flag("--tools", "LLAMA_ARG_TOOLS"),
    flag("--mcp-servers-config", "LLAMA_ARG_MCP_SERVERS_CONFIG"),
    flag("--mcp-servers-json", "LLAMA_ARG_MCP_SERVERS_JSON"),
    switch("-ag --agent", "LLAMA_ARG_AGENT", off="-no-ag --no-agent"),
    switch(
        "--ui-mcp-proxy --webui-mcp-proxy",
        "LLAMA_ARG_UI_MCP_PROXY LLAMA_ARG_WEBUI_MCP_PROXY",
        off="--no-ui-mcp-proxy --no-webui-mcp-proxy",
    ),
)
ALLOW_OPEN_TOOLS = flag("--allow-unauthenticated-tools", "LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS", takes_value=False)

CONTEXT = flag("-c --ctx-size", "LLAMA_ARG_CTX_SIZE")
BATCH = flag("-b --batch-size", "LLAMA_ARG_BATCH")
UBATCH = flag("-ub --ubatch-size", "LLAMA_ARG_UBATCH")
PARALLEL = flag("-np --parallel", "LLAMA_ARG_N_PARALLEL")
KV_UNIFIED = switch("-kvu --kv-unified", "LLAMA_ARG_KV_UNIFIED", off="-no-kvu --no-kv-unified")
CONTEXT_PER_SLOT = flag("--kv-unified-per-slot", "LLAMA_ARG_KV_UNIFIED_PER_SLOT")
EXPERT_CACHE = flag("--moe-cache-mib", "LLAMA_ARG_MOE_CACHE_MIB")
NO_KV_OFFLOAD = flag("-nkvo --no-kv-offload", "LLAMA_ARG_NO_KV_OFFLOAD", takes_value=False)
CACHE_TYPE_K = flag("-ctk --cache-type-k", "LLAMA_ARG_CACHE_TYPE_K")
CACHE_TYPE_V = flag("-ctv --cache-type-v", "LLAMA_ARG_CACHE_TYPE_V")
FLASH_ATTENTION = flag("-fa --flash-attn", "LLAMA_ARG_FLASH_ATTN")
CACHE_RAM = flag("-cram --cache-ram", "LLAMA_ARG_CACHE_RAM")

EMBEDDINGS = flag("--embedding --embeddings", "LLAMA_ARG_EMBEDDINGS", takes_value=False)
RERANKING = flag("--rerank --reranking", "LLAMA_ARG_RERANKING", takes_value=False)
POOLING = flag("--pooling", "LLAMA_ARG_POOLING")
LORA = flag("--lora")
TEMPLATE_FILE = flag("--chat-template-file", "LLAMA_ARG_CHAT_TEMPLATE_FILE")

SLOT_SAVE_PATH = flag("--slot-save-path", "LLAMA_ARG_SLOT_SAVE_PATH")
KEEP_IDLE_SLOTS = "--no-cache-idle-slots"
SLOTS = flag("--slots", "LLAMA_ARG_ENDPOINT_SLOTS", takes_value=False)
NO_SLOTS = flag("--no-slots", takes_value=False)
THREADS = flag("-t --threads", "LLAMA_ARG_THREADS")
THREADS_BATCH = flag("-tb --threads-batch")

PREDICT = flag("-n --predict --n-predict", "LLAMA_ARG_N_PREDICT")
CONTEXT_SHIFT = switch("--context-shift", "LLAMA_ARG_CONTEXT_SHIFT", off="--no-context-shift")
GRAMMARS = tuple(map(flag, ("--grammar", "--grammar-file", "-j --json-schema", "-jf --json-schema-file")))
SPECULATION = flag("--spec-type", "LLAMA_ARG_SPEC_TYPE")

FIT = flag("-fit --fit", "LLAMA_ARG_FIT")
FIT_TARGET = flag("-fitt --fit-target", "LLAMA_ARG_FIT_TARGET")
FIT_CONTEXT = flag("-fitc --fit-ctx", "LLAMA_ARG_FIT_CTX")
DEVICE = flag("-dev --device", "LLAMA_ARG_DEVICE")
GPU_LAYERS = flag("-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
OVERRIDE_TENSOR = flag("-ot --override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR")
CPU_MOE = flag("-cmoe --cpu-moe", "LLAMA_ARG_CPU_MOE", takes_value=False)
N_CPU_MOE = flag("-ncmoe --n-cpu-moe", "LLAMA_ARG_N_CPU_MOE")
N_CPU_FFN = flag("-ncffn --n-cpu-ffn", "LLAMA_ARG_N_CPU_FFN")
TENSOR_SPLIT = flag("-ts --tensor-split", "LLAMA_ARG_TENSOR_SPLIT")
SPLIT_MODE = flag("-sm --split-mode", "LLAMA_ARG_SPLIT_MODE")
MAIN_GPU = flag("-mg --main-gpu", "LLAMA_ARG_MAIN_GPU")
PLACEMENT = (GPU_LAYERS, OVERRIDE_TENSOR, CPU_MOE, N_CPU_MOE, N_CPU_FFN, TENSOR_SPLIT)
"""--fit does not place layers if any of these flags is given."""
RPC = flag("--rpc", "LLAMA_ARG_RPC")

DRAFT_DEVICE = flag("-devd --device-draft --spec-draft-device")
DRAFT_GPU_LAYERS = flag(
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl", "LLAMA_ARG_N_GPU_LAYERS_DRAFT"
)
DRAFT_OVERRIDE_TENSOR = flag("-otd --override-tensor-draft --spec-draft-override-tensor")


class LlamaFlags(Flags):
    @property
    def context_shares(self) -> int:
        """Into how many parts -c is divided."""
        return 1 if self.has(KV_UNIFIED) else max(self.number(PARALLEL) or 1, 1)

    @property
    def placed_by_hand(self) -> bool:
        return any(self.has(each) and self.value(each) not in ("auto", "-1") for each in PLACEMENT)

    @property
    def has_tools(self) -> bool:
        return any(self.value(each) not in (None, "", *OFF) for each in TOOLS)

    @property
    def port(self) -> str | None:
        """None where the build's default applies."""
        later = self.args[max(self.positions(PORT), default=-1) + 1 :]
        presets = [port for word in later for prefix, port in PRESET_PORTS.items() if word.startswith(prefix)]
        return str(presets[-1]) if presets else self.value(PORT)

    @property
    def _image_tokens(self) -> int:
        """A model that the server downloads brings its projector with it, if it has one."""
        downloads = self.has(HF_REPO) or any(word.startswith("--vision-") for word in self.args)
        if not (self.has(MMPROJ) or self.has(MMPROJ_URL) or (downloads and self.value(MMPROJ_AUTO) not in OFF)):
            return 0
        most = self.number(IMAGE_MAX_TOKENS) or 0
        return most if most > 0 else max(LARGEST_IMAGE, self.number(IMAGE_MIN_TOKENS) or 0)

    @property
    def _is_on_cpu(self) -> bool:
        drafts_on_gpu = self.value(DRAFT_GPU_LAYERS) not in (None, "0") or self.has(DRAFT_DEVICE)
        drafts_on_gpu &= self.value(DRAFT_DEVICE) != "none"
        return (self.number(GPU_LAYERS) == 0 or self.value(DEVICE) == "none") and not drafts_on_gpu

    @property
    def _devices(self) -> Devices:
        listed = (self.value(DEVICE) or "").split(",") if self.has(DEVICE) else []
        beside = (self.value(DRAFT_DEVICE) or "").split(",")
        beside += [rule.rpartition("=")[2] for rule in self.items(OVERRIDE_TENSOR) + self.items(DRAFT_OVERRIDE_TENSOR)]
        if (self.has(MMPROJ) or self.has(MMPROJ_URL)) and self.value(MMPROJ_OFFLOAD) not in OFF:
            beside.append(self.value(MMPROJ_DEVICE) or next(iter(listed), FIRST_GPU))
        only = self.number(MAIN_GPU) or 0 if self.value(SPLIT_MODE) == "none" else None
        return Devices(listed, only, self.value(TENSOR_SPLIT) or "", self.has(RPC), beside)

    def traits(self, general: Traits) -> Traits:
        # A script or a container has flags of its own, and may show the server other GPUs.
        if not (self._is_on_cpu or general.gpus == () or general.is_wrapped):
            general = self._devices.applied_to(general)
        share = max(self.number(CONTEXT) or 0, 0) // self.context_shares
        context = min(filter(None, (share, max(self.number(CONTEXT_PER_SLOT) or 0, 0))), default=None)
        fits_layers = self.value(FIT) not in OFF and not self.placed_by_hand
        fits_context = self.value(FIT) not in OFF and not (context or self.has(CONTEXT))  # -c 0 is the trained context
        fit_target, cache_ram = self.number(FIT_TARGET), self.number(CACHE_RAM)
        return replace(
            general,
            context=context,
            ubatch=min(self.number(UBATCH) or DEFAULT_UBATCH, self.number(BATCH) or DEFAULT_BATCH),
            image_tokens=self._image_tokens,
            shifts_context=self.has(CONTEXT_SHIFT),
            fit_target=(1024 if fit_target is None else fit_target) * MIB if fits_layers or fits_context else None,
            fits_layers=fits_layers,
            least_fit_context=(self.number(FIT_CONTEXT) or DEFAULT_FIT_CONTEXT) if fits_context else None,
            cache_ram=(8192 if cache_ram is None or cache_ram < 0 else cache_ram) * MIB,
            expert_cache=max(self.number(EXPERT_CACHE) or 0, 0) * MIB,
            workers=tuple(dict.fromkeys(self.items(RPC))),
            gpus=() if self._is_on_cpu else general.gpus,
        )

    def in_profile(self, profile: Profile, script: "LlamaFlags | None" = None) -> Self:
        """Applies `profile`. A wrapper `script`'s own flags come first, and can be overridden but not removed."""
        command = script or self
        flags = self
        if profile.on_cpu and not command.has(RPC):
            flags = flags.without(*PLACEMENT, EXPERT_CACHE).setting(DEVICE, "none").setting(GPU_LAYERS, 0)
        elif profile.on_cpu or profile.offload:
            flags = flags.without(*PLACEMENT, *([DEVICE] if profile.on_cpu else [])).setting(FIT, "on")
            if script or flags.has(GPU_LAYERS):
                flags = flags.setting(GPU_LAYERS, "auto")
        if profile.draft_on_cpu or (profile.on_cpu and command.has(DRAFT_MODEL)):
            flags = flags.without(DRAFT_OVERRIDE_TENSOR).setting(DRAFT_DEVICE, "none").setting(DRAFT_GPU_LAYERS, 0)
        for changed, value in (
            (CONTEXT, profile.context and profile.context * (profile.context_shares or command.context_shares)),
            (UBATCH, profile.ubatch),
            (FIT_TARGET, profile.fit_target and profile.fit_target // MIB),
            (CACHE_RAM, profile.cache_ram and profile.cache_ram // MIB),
            (EXPERT_CACHE, profile.expert_cache and profile.expert_cache // MIB),
        ):
            if value is not None:
                flags = flags.setting(changed, value)
        if profile.mmproj_on_cpu or profile.on_cpu:
            flags = flags.without(MMPROJ_DEVICE).plus("--no-mmproj-offload")
        return flags
