"""What a server's buffers take, and how that changes with its context and micro-batch."""

from msgspec import Struct


class Sizes(Struct, frozen=True):
    pass
