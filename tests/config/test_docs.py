import re

import pytest

from supervisor.config.reader import load_config
from supervisor.config.tables import keys_of
from supervisor.core.lifecycle import MOVES, RUNNING
from supervisor.core.spec import GpuSpec, NotifySpec, PoolSpec, ServerSpec, UnitSpec
from tests.support.daemon import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(block, id=page.name)
    for page in PAGES
    for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("block", BLOCKS)
def test_every_example_loads_beside_another_unit(block, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{env\.(\w+)", block):
        monkeypatch.setenv(name, "value")
    (tmp_path / "example.toml").write_text(block)
    (tmp_path / "other.toml").write_text('units.another.command = "llama-server"')
    assert len(load_config(tmp_path).units) == 1 + len(set(re.findall(r'\[units\.("[^"]+"|[\w-]+)', block)))


@pytest.mark.parametrize("spec", [ServerSpec, GpuSpec, NotifySpec, PoolSpec, UnitSpec])
def test_every_key_has_a_row(spec):
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert keys_of(spec).keys() - rows == set()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@pytest.mark.parametrize(
    "mention",
    [
        r'ApiError\(\s*\w+,\s*"(\w+)"',
        r'\bRefusal\("(\w+)"',
        r'(?:bus\.warn\(|_warning\(|WarningEvent\(|code=)"(\w+)"',
    ],
    ids=["errors", "refusals", "warnings"],
)
def test_every_code_is_in_the_manual(mention):
    """`lapsed` ends a lease that was granted, so no caller gets it as an error."""
    codes = {code for file in ROOT.glob("supervisor/**/*.py") for code in re.findall(mention, file.read_text())}
    assert codes
    assert codes - set(re.findall(r"`(\w+)`", prose(ROOT / "docs/http.md"))) == set()


ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_state_diagram_has_every_move_and_no_other():
    arrows = re.findall(r"(\w+) --> (\w+)", ARCHITECTURE)
    drawn = {(each, target) for source, target in arrows for each in (RUNNING if source == "running" else [source])}
    assert drawn == {(source, target) for sources, target in MOVES.values() for source in sources - {target}}


def test_the_tour_of_the_code_names_what_is_there():
    stops = re.findall(r"^\| \d+ \| `(.+?)` \| (.+?) \|", ARCHITECTURE, re.MULTILINE)
    assert stops
    for file, names in stops:
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / "supervisor" / file).read_text())
        assert set(re.findall(r"\w+", names)) <= set(defined), file
