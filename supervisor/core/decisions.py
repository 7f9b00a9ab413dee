"""What the scheduler can decide. The fleet applies each one, and passes on those that need I/O."""

from dataclasses import dataclass

from supervisor.core.world import Claim, Comeback, Lease, Refusal, Unit


@dataclass(frozen=True)
class Grant:
    unit: Unit
    claims: tuple[Claim, ...]


@dataclass(frozen=True)
class Refuse:
    unit: Unit
    claims: tuple[Claim, ...]
    refusal: Refusal


@dataclass(frozen=True)
class Launch:
    unit: Unit
    why: str
    parked: bool = False


@dataclass(frozen=True)
class TryFullProfile:
    unit: Unit


@dataclass(frozen=True)
class Drain:
    unit: Unit
    why: str


@dataclass(frozen=True)
class Resume:
    unit: Unit


@dataclass(frozen=True)
class Halt:
    unit: Unit
    why: str
    comeback: Comeback | None = None


@dataclass(frozen=True)
class Settle:
    """Put a unit that has no process where it was wished to be."""

    unit: Unit


@dataclass(frozen=True)
class Park:
    unit: Unit


@dataclass(frozen=True)
class Unpark:
    unit: Unit


@dataclass(frozen=True)
class Wait:
    """Note what somebody is waiting for."""

    waiter: Unit | Lease
    reason: str


@dataclass(frozen=True)
class Measure:
    pass


@dataclass(frozen=True)
class GrantLease:
    lease: Lease


@dataclass(frozen=True)
class EndLease:
    lease: Lease
    refusal: Refusal


Decision = (
    Grant
    | Refuse
    | Launch
    | TryFullProfile
    | Drain
    | Resume
    | Halt
    | Settle
    | Park
    | Unpark
    | Wait
    | Measure
    | GrantLease
    | EndLease
)
