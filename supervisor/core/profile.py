"""How large a server runs, in terms that belong to no engine."""

from msgspec import Struct

from supervisor.core.crash import Crash
from supervisor.core.sizes import Sizes


class Profile(Struct, frozen=True, omit_defaults=True):
    """What to change in a unit's command. The default changes nothing."""

    context: int | None = None
    """Tokens that one request gets."""
    ubatch: int | None = None
    offload: bool = False
    """Drop the command's own placement and let the server fit the layers."""
    fit_target: int | None = None
    mmproj_on_cpu: bool = False
    cache_ram: int | None = None
    fallback: str | None = None
    """The name of one of the unit's own `fallbacks`."""
    on_cpu: bool = False
    """Keep the server off this machine's GPUs altogether."""
    draft_on_cpu: bool = False
    expert_cache: int | None = None
    """Bytes of GPU memory that cache the experts which live in RAM."""
    context_shares: int | None = None
    """Into how many parts the server divides -c, where a script hides that from us and only its log tells."""

    @property
    def name(self) -> str:
        changes = (
            self.fallback,
            "cpu" if self.on_cpu else self.offload and "offload",
            self.context and f"c{self.context}",
            self.ubatch and f"ub{self.ubatch}",
            self.fit_target and f"fit{self.fit_target >> 20}",
            self.mmproj_on_cpu and "mmproj-cpu",
            self.draft_on_cpu and "draft-cpu",
            self.expert_cache is not None and f"moe{self.expert_cache >> 20}",
            self.cache_ram is not None and f"cram{self.cache_ram >> 20}",
        )
        return "-".join(change for change in changes if change) or "full"


FULL = Profile()
ASSUMED_UBATCH = 512
LARGEST_IMAGE = 1120
"""Tokens. No model is known to need more than Gemma 4, which needs so many of an image in one micro-batch."""


GpuName = int | str
"""An index, the start of a UUID, or a name that only the server can resolve, such as Vulkan1."""


class Traits(Struct, frozen=True):
    """What the scheduler needs to know of a unit's command and kind, as its engine reads them."""

    adjustable: bool = False
    """Whether a profile can reach the server at all."""
    context: int | None = None
    ubatch: int | None = None
    image_tokens: int = 0
    """The micro-batch that one image needs; 0 if the command can have no projector."""
    shifts_context: bool = False
    """It drops old tokens when its context is full, and writes on."""
    fit_target: int | None = None
    """What the server leaves free on a GPU, if it places the model or chooses the context itself."""
    fits_layers: bool = False
    """The server leaves on the CPU the layers that do not fit."""
    least_fit_context: int | None = None
    """How far the server may cut the context to make it fit, if it may."""
    cache_ram: int | None = None
    expert_cache: int = 0
    workers: tuple[str, ...] = ()
    """The RPC workers that hold part of its model, each as "host:port"."""
    worker_address: str | None = None
    """Where it listens, if it is an RPC worker itself."""
    gpus: tuple[GpuName, ...] | None = None
    """The GPUs that the command and the unit's `gpus` leave for the model, in the server's order; None for all."""
    split: tuple[float, ...] = ()
    """The model's proportions on those, if the command gives them. A GPU that has none is not used."""
    side_gpus: tuple[GpuName, ...] = ()
    """GPUs that are named for something small, such as a draft model."""
    elastic: bool = False
    """The server queues jobs, takes all free GPU memory for them, and can release most of it without stopping."""
    keeps_failed_options: bool = False
    """A request that fails or is abandoned leaves its options to the next one, until the process is replaced."""
    loses_last_lines: bool = False
    """The server may exit before its log has said why."""
    is_wrapped: bool = False
    """A script or a container: the server may not be among our descendants."""
    has_dry_run: bool = False
    """Its memory can be estimated without starting it."""
    scratch_per_token: int = 0
    """The GPU memory that it takes only during a request, in bytes for each token of the micro-batch."""


class Observed(Struct):
    """What a process has told of itself, or None. Its log reader fills one in, and the fleet is given copies."""

    context: int | None = None
    """Tokens per request that were asked of the allocator, which may be more than the model was trained on."""
    total_context: int | None = None
    """The same for all of its slots together."""
    trained_context: int | None = None
    served_context: int | None = None
    slots: int | None = None
    """How many requests it works on at once."""
    shared_cells: int | None = None
    """The tokens that its KV cache holds, if several slots share that."""
    ubatch: int | None = None
    gpu_layers: int | None = None
    layers: int | None = None
    gpu_weights: int = 0
    """Bytes of weights on all GPUs."""
    has_kv_cache: bool = False
    """The load got as far as allocating its KV cache."""
    sizes: Sizes | None = None
    """What the load takes, or would have taken."""
    projected_shortage: Crash | None = None
    """During a load: the allocation that will fail, according to the server's dry run."""
    takes_images: bool | None = None
    speculation_off: bool = False
    """The server runs without the draft model or MTP that its command asks for."""
    missing_worker: Crash | None = None
    """The server could not use one of its RPC workers, and went on without it."""
    fit_reduced: bool = False
    """The server's own fitting left layers, or parts of them, on the CPU, or cut the context."""
    can_fit: bool = True
    has_cache_ram: bool = True
    prompt_tokens: int = 0
    """The length of the latest prompt."""
    longest_prefill: int = 0
    """The most tokens that it has read for one request, leaving out those that were cached."""
    prefill_speed: float | None = None
    """Tokens a second, in its latest prefill of some length."""
    props: dict[str, object] | None = None
    """The server's reply to GET /props."""
    self_sleeping: bool = False
    """The server has unloaded its model by itself, as with --sleep-idle-seconds."""


def ubatch_in_use(profile: Profile, observed: Observed, traits: Traits) -> int:
    return profile.ubatch or observed.ubatch or traits.ubatch or ASSUMED_UBATCH
