import threading
from contextlib import suppress

import anyio
import pytest

from supervisor.host.blocking import HungError, in_thread


def test_a_subject_that_hangs_gets_no_second_thread_and_holds_up_no_other():
    answers, calls = threading.Event(), []

    async def main():
        for function in (answers.wait, lambda: calls.append("too early")):
            with pytest.raises(HungError, match=r"the disk has not answered for 0\.05 s"):
                await in_thread("the disk", function, 0.05)
        assert await in_thread("another disk", lambda: 7) == 7
        answers.set()
        while not calls:
            with suppress(HungError):
                await in_thread("the disk", lambda: calls.append("afterwards"))
            await anyio.lowlevel.checkpoint()

    anyio.run(main)
    assert calls == ["afterwards"]


def test_a_machine_that_is_out_of_threads_is_an_os_error_that_passes(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(OSError, match="can't start new thread"):
            anyio.run(in_thread, "a disk", int)
    assert anyio.run(in_thread, "a disk", int) == 0
