"""Installs conda-forge packages with no conda on the machine."""

import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_package(spec: str, folder: Path, final_folder: Path) -> None:
    """Install into `folder`, with the paths inside the files written for `final_folder`."""
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    # Progress bars are drawn on a terminal only, so a log gets this line.
    size_mib = sum(record.size or 0 for record in records) >> 20
    print(f"  {len(records)} packages, up to {size_mib} MiB to download", file=sys.stderr)
    await install(records, folder, alternative_target_prefix=final_folder, show_progress=True)
