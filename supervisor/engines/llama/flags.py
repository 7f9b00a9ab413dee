"""What llama-server's flags mean for its size, and how a profile changes them."""

from typing import Self

from msgspec.structs import replace

from supervisor.core.profile import Profile, Traits
from supervisor.core.quantities import MIB
from supervisor.engines.flags import OFF, Flags, flag

DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512

MODEL = flag("-m --model", "LLAMA_ARG_MODEL")
HF_REPO = flag("-hf -hfr --hf-repo", "LLAMA_ARG_HF_REPO")
HF_FILE = flag("-hff --hf-file", "LLAMA_ARG_HF_FILE")
ALIAS = flag("-a --alias", "LLAMA_ARG_ALIAS")
DRAFT_MODEL = flag("-md --model-draft --spec-draft-model", "LLAMA_ARG_MODEL_DRAFT")
MMPROJ = flag("-mm --mmproj", "LLAMA_ARG_MMPROJ")
IMAGE_TOKENS = flag("--image-max-tokens", "LLAMA_ARG_IMAGE_MAX_TOKENS")

HOST = flag("--host", "LLAMA_ARG_HOST")
PORT = flag("--port", "LLAMA_ARG_PORT")
API_KEY = flag("--api-key", "LLAMA_API_KEY")
API_KEY_FILE = flag("--api-key-file")
API_PREFIX = flag("--api-prefix", "LLAMA_ARG_API_PREFIX")
SSL_KEY = flag("--ssl-key-file", "LLAMA_ARG_SSL_KEY_FILE")
SSL_CERT = flag("--ssl-cert-file", "LLAMA_ARG_SSL_CERT_FILE")
VERBOSITY = flag("-lv --verbosity --log-verbosity", "LLAMA_LOG_VERBOSITY")
VERBOSE = flag("-v --verbose --log-verbose", takes_value=False)
LOG_DISABLE = flag("--log-disable", takes_value=False)

CONTEXT = flag("-c --ctx-size", "LLAMA_ARG_CTX_SIZE")
BATCH = flag("-b --batch-size", "LLAMA_ARG_BATCH")
UBATCH = flag("-ub --ubatch-size", "LLAMA_ARG_UBATCH")
PARALLEL = flag("-np --parallel", "LLAMA_ARG_N_PARALLEL")
KV_UNIFIED = flag("-kvu --kv-unified", "LLAMA_ARG_KV_UNIFIED", takes_value=False)
NO_KV_OFFLOAD = flag("-nkvo --no-kv-offload", "LLAMA_ARG_NO_KV_OFFLOAD", takes_value=False)
CACHE_TYPE_K = flag("-ctk --cache-type-k", "LLAMA_ARG_CACHE_TYPE_K")
CACHE_TYPE_V = flag("-ctv --cache-type-v", "LLAMA_ARG_CACHE_TYPE_V")
FLASH_ATTENTION = flag("-fa --flash-attn", "LLAMA_ARG_FLASH_ATTN")
CACHE_RAM = flag("-cram --cache-ram", "LLAMA_ARG_CACHE_RAM")

SLOT_SAVE_PATH = flag("--slot-save-path")
SLOTS = flag("--slots", "LLAMA_ARG_ENDPOINT_SLOTS", takes_value=False)
NO_SLOTS = flag("--no-slots", takes_value=False)
THREADS = flag("-t --threads", "LLAMA_ARG_THREADS")
THREADS_BATCH = flag("-tb --threads-batch")

PREDICT = flag("-n --predict --n-predict", "LLAMA_ARG_N_PREDICT")
SPECULATION = flag("--spec-type", "LLAMA_ARG_SPEC_TYPE")
GRAMMAR = flag("--grammar --grammar-file -j --json-schema -jf --json-schema-file")
NO_PREFILL = flag("--no-prefill-assistant", "LLAMA_ARG_NO_PREFILL_ASSISTANT", takes_value=False)

FIT = flag("-fit --fit", "LLAMA_ARG_FIT")
FIT_TARGET = flag("-fitt --fit-target", "LLAMA_ARG_FIT_TARGET")
DEVICE = flag("-dev --device", "LLAMA_ARG_DEVICE")
GPU_LAYERS = flag("-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
OVERRIDE_TENSOR = flag("-ot --override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR")
CPU_MOE = flag("-cmoe --cpu-moe", "LLAMA_ARG_CPU_MOE", takes_value=False)
N_CPU_MOE = flag("-ncmoe --n-cpu-moe", "LLAMA_ARG_N_CPU_MOE")
TENSOR_SPLIT = flag("-ts --tensor-split", "LLAMA_ARG_TENSOR_SPLIT")
SPLIT_MODE = flag("-sm --split-mode", "LLAMA_ARG_SPLIT_MODE")
PLACEMENT = (GPU_LAYERS, OVERRIDE_TENSOR, CPU_MOE, N_CPU_MOE, TENSOR_SPLIT)
"""--fit does not place layers beside any of these."""


class LlamaFlags(Flags):
    @property
    def context_shares(self) -> int:
        """Into how many parts -c is divided."""
        return 1 if self.has(KV_UNIFIED) else max(self.number(PARALLEL) or 1, 1)

    @property
    def placed_by_hand(self) -> bool:
        return any(self.has(each) and self.value(each) not in ("auto", "-1") for each in PLACEMENT)

    def traits(self, general: Traits) -> Traits:
        context = max(self.number(CONTEXT) or 0, 0) // self.context_shares or None
        fits = self.value(FIT) not in OFF and not (self.placed_by_hand and context)
        fit_target, cache_ram = self.number(FIT_TARGET), self.number(CACHE_RAM)
        on_cpu = self.number(GPU_LAYERS) == 0 or self.value(DEVICE) == "none"
        return replace(
            general,
            context=context,
            ubatch=min(self.number(UBATCH) or DEFAULT_UBATCH, self.number(BATCH) or DEFAULT_BATCH),
            image_tokens=(self.number(IMAGE_TOKENS) or 512) if self.has(MMPROJ) else 0,
            fit_target=(1024 if fit_target is None else fit_target) * MIB if fits else None,
            cache_ram=(8192 if cache_ram is None or cache_ram < 0 else cache_ram) * MIB,
            gpus=() if on_cpu else general.gpus,
        )

    def in_profile(self, profile: Profile, shares: int | None = None) -> Self:
        flags = self.without(*PLACEMENT).setting(FIT, "on") if profile.offload else self
        for changed, value in (
            (CONTEXT, profile.context and profile.context * (shares or self.context_shares)),
            (UBATCH, profile.ubatch),
            (FIT_TARGET, profile.fit_target and profile.fit_target // MIB),
            (CACHE_RAM, profile.cache_ram and profile.cache_ram // MIB),
        ):
            if value is not None:
                flags = flags.setting(changed, value)
        return flags.plus("--no-mmproj-offload") if profile.mmproj_on_cpu else flags
