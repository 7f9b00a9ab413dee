"""Says why a file cannot be read. A service's account often cannot see a file that its owner sees plainly."""

import os
import pwd
import shlex
import stat
from pathlib import Path


def why_unreadable(path: Path, *, is_folder: bool = False) -> str | None:
    """A clause that begins with the path, as in "/a/b does not exist", or None if all is well. May block."""
    try:
        if stat.S_ISDIR(path.stat().st_mode) != is_folder:
            return f"{path} is {'not ' * is_folder}a folder"
    except (FileNotFoundError, NotADirectoryError):
        return _why_missing(path)
    except PermissionError:
        return _why_out_of_reach(path)
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    except ValueError:
        return f"{path} does not exist"
    if os.access(path, os.X_OK if is_folder else os.R_OK, effective_ids=True):
        return None
    cure = _how_to_allow("rx" if is_folder else "r", _real(path))
    return f"{path} may not be read by the account {_account()}; {cure}"


def _why_missing(path: Path) -> str:
    for step in (path, *path.parents):
        if os.path.islink(step) and not os.path.exists(step):  # noqa: PTH110, PTH114  (these never raise)
            link = "is a link" if step == path else f"is behind {step}, a link"
            return f"{path} {link} to {_real(step)}, which does not exist"
    return f"{path} does not exist"


def _why_out_of_reach(path: Path) -> str:
    problem = f"{path} is out of reach of the account {_account()}"
    for folder in reversed(_real(path).parents):
        if not os.access(folder, os.X_OK, effective_ids=True):
            return f"{problem}, which may not enter {folder}; {_how_to_allow('x', folder)}"
    return problem


def _how_to_allow(permission: str, path: Path) -> str:
    return f"allow it with `sudo setfacl -m u:{_account()}:{permission} {shlex.quote(str(path))}`"


def _real(path: Path) -> Path:
    """Follows links as far as the account can see them."""
    return Path(os.path.realpath(path))


def _account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
