"""8 clients on 3 units of the simulated GPU, under random faults in the servers and around the daemon."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chaos import Chaos

MOST_GROWTH_MIB = 10
"""What the bounded histories of events and output take as they fill, and some slack for the allocator."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    end = time.monotonic() + args.minutes * 60
    report = Chaos(folder, args.seed).run(until=lambda _: time.monotonic() >= end)
    if report.growth_mib > MOST_GROWTH_MIB:
        report.violations.append(f"the daemon grew by {report.growth_mib:.1f} MiB")
    print(report)
    if report.violations:
        sys.exit(f"The daemon's log and state are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
