"""Make simulated cards, or occupy memory on them, from a shell."""

import argparse
import shlex
import signal
from pathlib import Path

from tests.support.simgpu import SimGpu, take


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.support.simgpu", description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    create = verbs.add_parser("create", help="make cards and print the variables to export")
    create.add_argument("folder", type=Path)
    create.add_argument("sizes_mib", type=int, nargs="+")
    hold = verbs.add_parser("hold", help="occupy memory until killed")
    hold.add_argument("mib", type=int)
    hold.add_argument("--card", type=int, default=0)
    args = parser.parse_args()
    if args.verb == "hold":
        take(args.mib, args.card)
        print("holding", flush=True)
        signal.pause()
    else:
        for name, value in SimGpu(args.folder, *args.sizes_mib).env.items():
            print(f"export {name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
