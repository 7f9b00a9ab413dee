"""What a server's buffers take, and how that changes with its context and micro-batch."""

from bisect import bisect_left

from msgspec import Struct
from msgspec.structs import replace

CONTEXT_STEP = 256
USUAL_UBATCH = 512


class Buffers(Struct, frozen=True, omit_defaults=True):
    """The bytes that a server takes on one device."""

    weights: int
    kv: int
    compute: int
    other: int = 0
    """What no profile changes, such as a projector."""
    growing_kv: int = 0
    """The part of `kv` that is in step with the context. A sliding window and a recurrent state are not."""
    growing_compute: int = 0
    """The part of `compute` that is in step with the context. All of `compute` is in step with the micro-batch."""
    least_compute: int = 0
    """What `compute` is with next to no context."""


class Sizes(Struct, frozen=True, omit_defaults=True):
    """The figures of one load or dry run, and the context and micro-batch that it had."""

    context: int
    ubatch: int
    devices: tuple[Buffers, ...]
    free: tuple[int, ...] = ()
    """The bytes that each device has for those buffers."""
    trained_context: int | None = None
    scratch_per_token: int = 0
    """The bytes that each device takes later, during a request, for a token of the micro-batch."""

    def at(self, context: int) -> "Sizes":
        cut = max(self.context - context, 0)

        def resized(old: Buffers) -> Buffers:
            kv, compute = (part * context // self.context for part in (old.growing_kv, old.growing_compute))
            # Tensors share their places in the buffer, so it can shrink by less than the part that grows.
            towards_least = old.compute - (old.compute - old.least_compute) * cut // self.context
            all_compute = max(old.compute - old.growing_compute + compute, towards_least)
            all_kv = old.kv - old.growing_kv + kv
            return replace(old, kv=all_kv, growing_kv=kv, compute=all_compute, growing_compute=compute)

        return replace(self, context=context, devices=tuple(map(resized, self.devices)))

    def needed(self, context: int, ubatch: int) -> list[int]:
        """The bytes on each device, once a full micro-batch has run."""
        scratch = self.scratch_per_token * ubatch
        return [
            each.weights + each.kv + each.other + each.compute * ubatch // self.ubatch + scratch
            for each in self.at(context).devices
        ]

    def shortage(self, context: int, ubatch: int, spare: int = 0) -> int:
        """The bytes that are missing, if `spare` are to stay free on each device."""
        needed = self.needed(context, ubatch)
        return sum(max(size + spare - free, 0) for size, free in zip(needed, self.free, strict=True))

    def largest_context(self, limit: int, ubatch: int, spare: int) -> int:
        """`limit` or a multiple of `CONTEXT_STEP`; 0 if none fits."""
        contexts = [*range(CONTEXT_STEP, limit, CONTEXT_STEP), limit]
        fitting = bisect_left(contexts, True, key=lambda context: self.shortage(context, ubatch, spare) > 0)
        return contexts[fitting - 1] if fitting else 0


def largest_that_fits(sizes: Sizes, spare: int, least_context: int, least_ubatch: int) -> tuple[int, int] | None:
    """The context and the micro-batch to run with, neither larger than `sizes` had.

    A smaller micro-batch costs only speed, so it goes first if that saves the whole context. Otherwise it goes no lower
    than `USUAL_UBATCH` for as long as the context can give way, since below that it frees little and costs much.
    """
    least_ubatch = min(least_ubatch, sizes.ubatch)
    steps = range((sizes.ubatch - 1) // CONTEXT_STEP * CONTEXT_STEP, least_ubatch, -CONTEXT_STEP)
    ubatches = [sizes.ubatch, *steps, least_ubatch]
    for ubatch in ubatches:
        if not sizes.shortage(sizes.context, ubatch, spare):
            return sizes.context, ubatch
    for ubatch in (each for each in ubatches if each <= max(USUAL_UBATCH, least_ubatch)):
        if (context := sizes.largest_context(sizes.context, ubatch, spare)) >= max(least_context, 1):
            return context, ubatch
    return None
