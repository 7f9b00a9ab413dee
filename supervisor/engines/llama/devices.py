"""Which of the GPUs that llama-server sees its flags put the model on."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from supervisor.core.profile import Traits
from supervisor.host.gpu.visible import ggml_device

FIRST_GPU = "CUDA0"


@dataclass(frozen=True)
class Devices:
    """Names are ggml's, as --list-devices prints them."""

    listed: Sequence[str]
    """The value of --device; empty for all."""
    only: int | None
    """With -sm none: the place, among those, of the one that is used."""
    tensor_split: str
    has_workers: bool
    beside: Sequence[str]
    """Those of a draft model, a projector or single tensors."""

    def applied_to(self, traits: Traits) -> Traits:
        """`traits.gpus` are the GPUs that the server sees."""
        names, split = self._of_the_model()
        gpus = tuple(ggml_device(traits.gpus, name) for name in names if _is_local_gpu(name))
        beside = tuple(ggml_device(traits.gpus, name) for name in self.beside if _is_local_gpu(name))
        if names and not gpus:
            return replace(traits, gpus=beside or traits.gpus)
        if names:
            split = [share for name, share in zip(names, split, strict=False) if _is_local_gpu(name)]
        return replace(traits, gpus=gpus or traits.gpus, split=tuple(split), side_gpus=beside)

    def _of_the_model(self) -> tuple[Sequence[str], list[float]]:
        if self.has_workers and not self.listed:
            return (), []  # the workers' devices come first, and only they know how many they have
        if self.only is None:
            return self.listed, _proportions(self.tensor_split)
        if self.only < 0:
            return ["none"], []
        return self.listed[self.only : self.only + 1] if self.listed else [f"CUDA{self.only}"], []


def _is_local_gpu(name: str) -> bool:
    return name[-1:].isdecimal() and not name.upper().startswith("RPC")


def _proportions(text: str) -> list[float]:
    """A value that makes no sense is the server's to report."""
    try:
        shares = [float(share) for share in re.split(r"[,/]+", text.rstrip(",/"))]
    except ValueError:
        return []
    return shares if all(0 <= share < math.inf for share in shares) else []
