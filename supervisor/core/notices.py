"""The wording of what the fleet tells others."""

from supervisor.core.crash import Crash
from supervisor.core.events import CrashEvent, LeaseEvent, ProfileEvent, WarningEvent
from supervisor.core.profile import FULL
from supervisor.core.world import Lease, Refusal, Unit


def crashed(unit: Unit, crash: Crash, remedy: str, now: float) -> CrashEvent:
    return CrashEvent(
        unit=unit.name,
        cause=crash.cause,
        exit=crash.exit,
        evidence=crash.evidence,
        remedy=remedy,
        backoff_seconds=round(unit.retry_at - now, 3),
    )


def profile_changed(unit: Unit, why: str) -> ProfileEvent:
    profile = unit.profile
    context, ubatch = profile.context or unit.traits.context, profile.ubatch or unit.traits.ubatch
    return ProfileEvent(
        unit=unit.name, name=profile.name, context=context, ubatch=ubatch, reduced=profile != FULL, why=why
    )


def runs_reduced(unit: Unit) -> WarningEvent:
    reason = "others held memory when it started" if unit.cramped else unit.last_error or "it failed before"
    message = f"{unit.name} runs reduced, as {unit.profile.name}: {reason}"
    return WarningEvent(unit=unit.name, code="reduced", message=message)


def lease_changed(lease: Lease, change: str) -> LeaseEvent:
    return LeaseEvent(lease=lease.id, change=change, gpu=lease.gpu, memory_bytes=lease.memory, note=lease.note)


def removed(name: str) -> Refusal:
    return Refusal("model_not_found", f"{name} was removed from the config")
