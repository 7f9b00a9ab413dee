"""What the demo shows. Each claim is checked before it is printed."""

import psutil

from contrib.tour.config import CONTEXT, GREEDY_UBATCH, MEMORY_LIMIT
from contrib.tour.daemon import Answer, Daemon, DemoError, comes_true

QUESTION = "What is the capital of France?"


def heading(text: str) -> None:
    print(f"\n== {text}")


def claim(text: str, holds: object, found: object) -> None:
    if not holds:
        raise DemoError(f"expected: {text}\nfound: {found}")
    print(f"ok: {text}")


def ask(daemon: Daemon, unit: str) -> Answer:
    print(f"{unit} <- {QUESTION}")
    answer = daemon.ask(unit, QUESTION)
    print(f"{unit} -> {answer.text}")
    return answer


def an_answer(daemon: Daemon) -> None:
    heading("An answer: a request wakes its unit")
    before = daemon.unit("modest")
    claim("modest is asleep", before["state"] == "asleep", before)
    answer = ask(daemon, "modest")
    claim("modest woke and answered", answer.unit == "modest" and "Paris" in answer.text, answer)


def a_crash(daemon: Daemon) -> None:
    heading(f"A crash: greedy wants -ub {GREEDY_UBATCH}, and prlimit allows it only {MEMORY_LIMIT / 1e9} GB")
    answer = ask(daemon, "greedy")
    daemon.supervisorctl("events", "--type", "crash")
    crashes = daemon.events("crash", "greedy")
    claim("llama-server ran out of memory", any(crash["cause"].startswith("oom_") for crash in crashes), crashes)
    claim("the client's first request was answered anyway", answer.unit == "greedy" and "Paris" in answer.text, answer)

    heading("The reduced profile")
    daemon.supervisorctl("status")
    profile = daemon.unit("greedy")["profile"]
    claim(f"-ub came down to {profile['ubatch']}", profile["reduced"] and profile["ubatch"] < GREEDY_UBATCH, profile)
    claim(f"the context is still {CONTEXT}", profile["context"] == CONTEXT, profile)
    claim(f"the reply said so, in X-Supervisor-Profile: {profile['name']}", answer.profile == profile["name"], answer)

    heading("Perf events, read from the server's log")
    comes_true(lambda: daemon.events("perf", "greedy"), 10)  # the log can trail the reply
    daemon.supervisorctl("events", "--type", "perf")
    counts = [event["completion_tokens"] for event in daemon.events("perf", "greedy")]
    claim(f"greedy's event counts the {answer.tokens} tokens of its reply", counts == [answer.tokens], counts)


def a_swap(daemon: Daemon) -> None:
    heading("A swap")
    pid = daemon.unit("greedy")["pid"]
    daemon.supervisorctl("swap", "modest")
    modest, greedy = daemon.unit("modest"), daemon.unit("greedy")
    claim("modest is ready", modest["state"] == "ready", modest)
    claim(f"greedy is asleep, and its process {pid} is gone", greedy["state"] == "asleep" and has_ended(pid), greedy)


def a_sleep(daemon: Daemon) -> None:
    heading("A sleep: by command here, and by itself after five idle minutes")
    pid = daemon.unit("modest")["pid"]
    daemon.supervisorctl("sleep", "modest")
    daemon.supervisorctl("status")
    modest = daemon.unit("modest")
    claim(f"modest is asleep, and its process {pid} is gone", modest["state"] == "asleep" and has_ended(pid), modest)


def has_ended(pid: int) -> bool:
    return not psutil.pid_exists(pid)


SCENES = (an_answer, a_crash, a_swap, a_sleep)
