"""Faults that take more than a signal to make."""

import ctypes
import os
import signal
import struct
from contextlib import contextmanager, suppress

import psutil
import pytest

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
MNT_DETACH = 2
NEVER_READY = {"kind": "generic", "command": "sh -c 'while echo retrying; do sleep 0.1; done' ${PORT}"}
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def hung_mount(folder):
    """Covers the folder with a FUSE mount that nobody serves, so that every call on a path in it blocks."""
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        pytest.skip(f"a hung mount needs /dev/fuse: {error}")
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    try:
        if _libc.mount(b"hung", bytes(folder), b"fuse", 0, options):
            pytest.skip(f"a hung mount needs root: {os.strerror(ctypes.get_errno())}")
        yield device
    finally:
        os.close(device)
        _libc.umount2(bytes(folder), MNT_DETACH)


def take_a_request_and_keep_it(device):
    """On a hung mount. The kernel then lets no signal end the process that asked, until the mount is gone."""
    init_id = struct.unpack_from("Q", os.read(device, 1 << 20), 8)[0]
    protocol_7_22 = struct.pack("IIIIHHI", 7, 22, 0, 0, 0, 0, 4096)
    os.write(device, struct.pack("IiQ", 16 + len(protocol_7_22), 0, init_id) + protocol_7_22)
    os.read(device, 1 << 20)


@contextmanager
def main_thread_stopped(pid):
    """llama-server then runs no model, as when the GPU hangs, and its HTTP threads go on answering."""
    if _libc.ptrace(PTRACE_SEIZE, pid, None, None):
        pytest.skip(f"stopping one thread needs ptrace: {os.strerror(ctypes.get_errno())}")
    _libc.ptrace(PTRACE_INTERRUPT, pid, None, None)
    os.waitpid(pid, 0)
    try:
        yield
    finally:
        if _libc.ptrace(PTRACE_DETACH, pid, None, None):  # it was killed, and its parent hears of that only after us
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_as_systemd_does(daemon):
    """Kills the daemon and its lifelines together, so that none of them can clean up."""
    process = psutil.Process(daemon.process.pid)
    process.suspend()
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            if "lifeline" in child.cmdline():
                child.send_signal(signal.SIGKILL)
    process.kill()
    daemon.process.wait()
