"""Whether a prompt is sure to fit a unit's context, as far as can be told before a server has counted its tokens."""

from supervisor.core.conversations import Prompt, Turn
from supervisor.core.lifecycle import SERVING
from supervisor.core.unit import Unit

TEMPLATE_TOKENS = 512
"""What a chat template may add of its own, such as a default system prompt and the rules for calling tools."""
SMALLEST_TRAINED_CONTEXT = 2048


def most_tokens(body_bytes: int, prompt: Prompt | None, earlier: Turn | None) -> int:
    """A token takes a byte or more. What an earlier turn of the conversation held has been counted exactly."""
    size = prompt.chain.size if prompt else 0
    if not earlier:
        return max(body_bytes, size) + TEMPLATE_TOKENS
    # The chain leaves out reasoning, and the body may only link to an image.
    added = max(body_bytes - earlier.body_bytes, size - earlier.prompt.chain.size, 0)
    return earlier.prompt_tokens + added + TEMPLATE_TOKENS


def sure_context(unit: Unit) -> int:
    """Until a profile has run, its model may turn out to be trained for less than the command asks."""
    has_run = unit.state in SERVING or unit.profile.name in unit.learned.served_context
    return (unit.context or 0) if has_run else min(unit.context or 0, SMALLEST_TRAINED_CONTEXT)
