"""Simulated NVIDIA cards that the real llama-server and the real pynvml both see. See README.md."""

from tests.support.simgpu.cards import SimGpu
from tests.support.simgpu.ledger import first_visible_card, take

__all__ = ["SimGpu", "first_visible_card", "take"]
