"""The place in a stream where a second reply of the server's takes over from the first."""

from dataclasses import dataclass

from supervisor.gateway.apis.usage import Json


@dataclass
class Seam:
    opening: list[Json]
    """The events without output that the client has had: those that open the reply and its blocks."""
    last_output: Json
    added_to_prompt: int
    """The server now counts so many tokens of the answer as part of the prompt."""
    generated: int
    is_at_limit: bool
    """No token is left. The server is still asked for one, because only it knows the usage."""

    def rewrite(self, event: Json) -> Json | None:
        """Makes an event of the new reply read as one of the old, or drops it."""
        raise NotImplementedError

    def correct_usage(self, usage: Json, prompt_key: str, answer_key: str) -> None:
        usage[prompt_key] -= self.added_to_prompt
        usage[answer_key] += self.generated
        usage["total_tokens"] = usage[prompt_key] + usage[answer_key]
        if details := usage.get(f"{prompt_key}_details"):
            details["cached_tokens"] = min(details["cached_tokens"], usage[prompt_key])

    def correct_timings(self, event: Json) -> None:
        if timings := event.get("timings"):
            prompt = timings["prompt_n"] + timings.get("cache_n", 0) - self.added_to_prompt
            cached = min(timings.get("cache_n", 0), prompt)
            predicted = timings["predicted_n"] + self.generated
            predicted_ms = timings["predicted_ms"] * predicted / max(timings["predicted_n"], 1)
            timings.update(cache_n=cached, prompt_n=prompt - cached, predicted_n=predicted, predicted_ms=predicted_ms)
