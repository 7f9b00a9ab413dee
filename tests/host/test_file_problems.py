"""Why a file cannot be read, asked by an account that file modes apply to."""

import os
import pwd
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from supervisor.host.file_problems import why_unreadable


@pytest.fixture
def account() -> Iterator[str]:
    """Modes do not keep root out, so root becomes nobody for the length of the test."""
    original = os.geteuid()
    os.seteuid(original or pwd.getpwnam("nobody").pw_uid)
    try:
        yield pwd.getpwuid(os.geteuid()).pw_name
    finally:
        os.seteuid(original)


@pytest.fixture
def model(account: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        model = Path(top).resolve() / "my home" / "models" / "chat.gguf"
        model.parent.mkdir(parents=True)
        model.touch()
        yield model


def test_a_readable_file_has_no_problem(model: Path) -> None:
    (link := model.with_name("link")).symlink_to(model)
    assert why_unreadable(model) is None
    assert why_unreadable(link) is None


@pytest.mark.parametrize("name", ["absent.gguf", "absent/chat.gguf", "chat.gguf/inside", "nul\0"])
def test_a_missing_file_does_not_exist(model: Path, name: str) -> None:
    assert why_unreadable(model.parent / name) == f"{model.parent / name} does not exist"


def test_a_folder_is_no_file(model: Path) -> None:
    assert why_unreadable(model.parent) == f"{model.parent} is a folder"


def test_a_dangling_link_is_named_with_its_target(model: Path) -> None:
    link, target = model.with_name("link"), model.with_name("unmounted")
    link.symlink_to(target.name)
    assert why_unreadable(link) == f"{link} is a link to {target}, which does not exist"
    assert why_unreadable(link / "a") == f"{link}/a is behind {link}, a link to {target}, which does not exist"


def test_a_loop_of_links_is_told_in_the_systems_words(model: Path) -> None:
    (link := model.with_name("link")).symlink_to("link")
    assert why_unreadable(link) == f"{link} cannot be read: Too many levels of symbolic links"


@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_closed_folder_is_named_with_the_account_and_the_cure(
    model: Path, account: str, through_a_link: bool
) -> None:
    home = model.parents[1]
    (link := home.with_name("link")).symlink_to(model)
    home.chmod(0o600)
    path = link if through_a_link else model
    assert why_unreadable(path) == (
        f"{path} is out of reach of the account {account}, which may not enter {home}; "
        f"allow it with `sudo setfacl -m u:{account}:x '{home}'`"
    )


def test_a_closed_file_is_named_with_the_account_and_the_cure(model: Path, account: str) -> None:
    model.chmod(0o200)
    assert why_unreadable(model) == (
        f"{model} may not be read by the account {account}; allow it with `sudo setfacl -m u:{account}:r '{model}'`"
    )
