"""One call of `Fleet.tell`, and the changes to a unit that several facts, commands and decisions share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from supervisor.core.claim import Claim, Place, Refusal, unit_removed
from supervisor.core.events import Event, ProfileEvent, StateEvent
from supervisor.core.ledger import Ledger
from supervisor.core.lifecycle import Move, State, Why, after
from supervisor.core.profile import FULL, Observed
from supervisor.core.unit import Blueprint, CrashHistory, Sizing, Status, Target, TargetState, Unit
from supervisor.core.world import World


class Decision(Struct):
    """Made by the scheduler. One that takes I/O adds itself to the step's effects, for the runtime to carry out."""

    def apply(self, step: "Step") -> None:
        raise NotImplementedError


class Refuse(Decision):
    unit: Unit
    claims: tuple[Claim, ...]
    refusal: Refusal

    def apply(self, step: "Step") -> None:
        step.remove_claims(self.unit, self.claims)
        for claim in self.claims:
            claim.refusal = self.refusal
        step.effects.append(self)


Effect = Decision | Event


@dataclass
class Step:
    """Whatever changes the world takes a Step, and only `Fleet.tell` makes one."""

    world: World
    ledger: Ledger
    now: float
    random: Callable[[], float]
    unix_time: Callable[[], float]
    effects: list[Effect] = field(default_factory=list)

    def move(self, unit: Unit, move: Move, why: Why) -> None:
        previous, state = unit.state, after(unit.state, move)
        if state is not previous:
            unit.status = Status(state, self.now, why)
            self.effects.append(StateEvent(state, previous, why.text, why.reason, unit=unit.name))
        if previous is State.READY and move is Move.TERMINATE:
            unit.requests = replace(unit.requests, gpu_wait_began=self.now)
        if previous is State.READY or move is Move.LAUNCH:
            self.explain_wait(unit, "")

    def drain(self, unit: Unit, why: Why, rival: Place | None = None) -> None:
        if unit.state is not State.DRAINING:
            self.move(unit, Move.DRAIN, why)
        unit.requests = replace(unit.requests, rival=rival, gpu_wait_began=self.now)

    def enqueue(self, unit: Unit, claims: Iterable[Claim]) -> None:
        """Gives new requests their places, or running ones their places back."""
        requests, claims = unit.requests, tuple(claims)
        for claim in claims:
            claim.waiting_since = self.now
        waiting = tuple(sorted((*requests.waiting, *claims), key=lambda claim: claim.place))
        unit.requests = replace(requests, waiting=waiting, running=requests.running.difference(claims))

    def explain_wait(self, unit: Unit, waiting_for: str) -> None:
        self._count_waits(unit, unit.requests.waiting)
        unit.requests = replace(unit.requests, waiting_for=waiting_for, explained_at=self.now)

    def _count_waits(self, unit: Unit, claims: Iterable[Claim]) -> None:
        requests = unit.requests
        for claim in claims if requests.waiting_for else ():
            began = max(claim.waiting_since, requests.explained_at)
            claim.waits[requests.waiting_for] += round(1000 * (self.now - began))

    def remove_claims(self, unit: Unit, claims: tuple[Claim, ...]) -> None:
        requests, gone = unit.requests, set(claims)
        self._count_waits(unit, gone.intersection(requests.waiting))
        waiting = tuple(claim for claim in requests.waiting if claim not in gone)
        waiting_for = requests.waiting_for if waiting else ""
        unit.requests = replace(requests, waiting=waiting, running=requests.running - gone, waiting_for=waiting_for)

    def update_process(self, unit: Unit, **changes: object) -> None:
        unit.process = unit.process and replace(unit.process, **changes)

    def resize(self, unit: Unit, sizing: Sizing, why: str) -> None:
        if (profile := sizing.profile) != unit.profile:
            context, ubatch = profile.context or unit.traits.context, profile.ubatch or unit.traits.ubatch
            self.effects.append(ProfileEvent(profile.name, context, ubatch, profile != FULL, why, unit=unit.name))
        unit.sizing = sizing

    def apply_target(self, unit: Unit, why: Why) -> None:
        """Take a unit that has no process to its target state, or to sleep for `why` if it has none."""
        target = unit.target
        unit.target = Target(restart=target.restart, held_until=target.held_until, swapped_in=target.swapped_in)
        unit.crashes = replace(unit.crashes, recovering_since=None)
        if target.blueprint:
            self._redefine(unit, target.blueprint)
        if target.state is TargetState.STOPPED:
            unit.target = Target()
            self.move(unit, Move.DISABLE, target.why)
        else:
            self.move(unit, Move.SLEEP, why)
        if target.removed:
            Refuse(unit, unit.requests.waiting, unit_removed(unit.name)).apply(self)
            del self.world.units[unit.name]

    def _redefine(self, unit: Unit, blueprint: Blueprint) -> None:
        unit.definition, unit.learned = blueprint.definition, blueprint.learned
        unit.crashes = CrashHistory(count=unit.crashes.count)
        unit.previous_process = unit.previous_process and replace(unit.previous_process, observed=Observed())
        self.resize(unit, unit.learned.sizing, "reset")
