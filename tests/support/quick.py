"""`pytest --quick`: a test is skipped at the moment that it would start a process, or use a real program or model.

So no test is marked, and none can be in the wrong tier.
"""

import sys
from pathlib import Path

import pytest

from tests.support import tools

PROCESS_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
NOT_FETCHED = Path("/not-fetched-with-quick")


class QuickTier:
    def __init__(self):
        self._in_a_test = False
        sys.addaudithook(self._audit)
        tools.cached_folder = self._unfetched_folder
        tools.is_llama_1_0 = lambda: False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._in_a_test = True
        try:
            return (yield)
        finally:
            self._in_a_test = False

    def _audit(self, event, _args):
        if self._in_a_test and event in PROCESS_STARTS:
            pytest.skip("it starts a process")

    def _unfetched_folder(self, name, _fill, *, doing):
        """Modules put commands together as they are imported, for which any path will do."""
        if self._in_a_test:
            pytest.skip("it uses a real program or model")
        return NOT_FETCHED / name
