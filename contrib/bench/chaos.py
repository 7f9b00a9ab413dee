"""8 clients on 3 units of the simulated GPU, under random kills, freezes, sleeps, reloads and memory pressure."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.chaos import Chaos


def main() -> None:
    parser = argparse.ArgumentParser(prog="contrib/bench/run chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    report = Chaos(folder, args.seed).run(args.minutes * 60)
    print(report)
    if report.violations:
        sys.exit(f"The daemon's log and state are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
