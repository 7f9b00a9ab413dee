"""Whether a prompt is sure to fit a unit's context, as far as can be told before a server has counted its tokens."""

from supervisor.core.conversations import Prompt, Turn
from supervisor.core.fallback import context_floor
from supervisor.core.lifecycle import State
from supervisor.core.unit import Unit

TEMPLATE_TOKENS = 512
"""What a chat template may add of its own, such as a default system prompt and the rules for calling tools."""
SMALLEST_LIKELY_CONTEXT = 2048


def most_tokens(body_bytes: int, prompt: Prompt | None, earlier: Turn | None) -> int:
    """A token takes a byte or more. What an earlier turn of the conversation held has been counted exactly."""
    size = prompt.chain.size if prompt else 0
    if not earlier:
        return max(body_bytes, size) + TEMPLATE_TOKENS
    # The chain leaves out reasoning, and the body may only link to an image.
    added = max(body_bytes - earlier.body_bytes, size - earlier.prompt.chain.size, 0)
    return earlier.prompt_tokens + added + TEMPLATE_TOKENS


def sure_context(unit: Unit) -> int:
    """The least that a request which waits now may get, if the unit's next load has to be made smaller."""
    context, spec, traits = unit.context or 0, unit.spec, unit.traits
    if unit.state is State.READY:
        return context
    limits = [context, traits.least_fit_context or context]
    if traits.adjustable:
        limits.append(SMALLEST_LIKELY_CONTEXT if spec.fallbacks else context_floor(spec, context))
    if unit.profile.name not in unit.learned.served_context:  # its model may be trained for less than it asks
        limits.append(SMALLEST_LIKELY_CONTEXT)
    return min(limits)
