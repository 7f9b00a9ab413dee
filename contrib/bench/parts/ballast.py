"""A program that occupies the first visible NVIDIA card, as a game would. It needs only the driver."""

import argparse
import ctypes
import sys

MIB = 1 << 20
SMALLEST_PIECE = 2 * MIB


class Driver:
    def __init__(self, library: str) -> None:
        self._cuda = ctypes.CDLL(library)
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def free(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size: int) -> bool:
        return self._cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size)) == 0

    def fill_until(self, free: int) -> None:
        """The driver refuses the last few MiB that it calls free, so this takes ever smaller pieces."""
        piece = self.free() - free
        while (piece := min(piece, self.free() - free)) >= SMALLEST_PIECE:
            if not self.allocate(piece):
                piece //= 2

    def _call(self, function: str, *args: object) -> None:
        if error := getattr(self._cuda, function)(*args):
            sys.exit(f"{function} failed with CUDA error {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("driver", help="the CUDA driver's library")
    parser.add_argument(
        "action", choices=("leave", "need"), help="hold all but MIB until stdin closes; or allocate MIB and exit"
    )
    parser.add_argument("mib", type=int)
    args = parser.parse_args()
    driver = Driver(args.driver)
    if args.action == "need":
        sys.exit(0 if driver.allocate(args.mib * MIB) else "out of memory")
    driver.fill_until(args.mib * MIB)
    print("holding", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
