"""How large a server runs, in terms that belong to no engine."""

from msgspec import Struct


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

    @property
    def name(self) -> str:
        changes = (
            self.fallback,
            self.offload and "offload",
            self.context and f"c{self.context}",
            self.ubatch and f"ub{self.ubatch}",
            self.fit_target and f"fit{self.fit_target >> 20}",
            self.mmproj_on_cpu and "mmproj-cpu",
            self.cache_ram is not None and f"cram{self.cache_ram >> 20}",
        )
        return "-".join(change for change in changes if change) or "full"


FULL = Profile()


class Traits(Struct, frozen=True):
    """What a unit's command asks for, as its engine reads it."""

    adjustable: bool = False
    """Whether a profile can reach the server at all."""
    context: int | None = None
    ubatch: int | None = None
    image_tokens: int = 0
    """The micro-batch that one image needs; 0 without a projector."""
    fit_target: int | None = None
    """What the server leaves free on a card, if it places the model itself."""
    cache_ram: int | None = None
    gpus: tuple[int | str, ...] | None = None
    """The cards that the command confines itself to, by index or by the start of a UUID."""
    elastic: bool = False
    """It takes whatever is free while it works, and can give most of it back without stopping."""
    leaks_options: bool = False
    """A request that fails or is abandoned leaves its options to the next one, until the process is replaced."""
    opaque: bool = False
    """A script or a container: the server may not be among our descendants."""


class Observed(Struct):
    """What one run turned out to be, from its log and its own answers. Whatever it has not told is None."""

    context: int | None = None
    """Tokens per request that were asked of the allocator, which may be more than the model was trained on."""
    trained_context: int | None = None
    served_context: int | None = None
    ubatch: int | None = None
    gpu_layers: int | None = None
    layers: int | None = None
    gpu_weights: int = 0
    """Bytes of weights on all cards."""
    squeezed: bool = False
    """The server's own fitting left layers, or parts of them, on the CPU, or cut the context."""
    can_fit: bool = True
    has_cache_ram: bool = True
    prompt_tokens: int = 0
    """The length of the prompt that it took up last."""
    prefill_speed: float | None = None
    """Tokens a second, in its latest prefill of some length."""
    props: dict[str, object] | None = None
    """How it describes itself."""
    dozing: bool = False
    """In a sleep of its own, with its memory given back."""
