"""The notes of `supervisorctl check` on commands that load, but would not do what their owner expects."""

import json

from tests.support import tools
from tests.support.daemon import llama


def test_each_command_gets_the_note_that_it_needs(new_daemon):
    server = tools.llama_server()
    expected = {
        "plain": (llama(), None),
        "named": ({"command": llama("--alias named,known"), "aliases": ["known"]}, None),
        "renamed": (llama("--alias old-name"), "cannot ask for old-name"),
        "dated": (llama("-fa --jinja --draft-max 16"), "--draft-max, -fa without a value: This build"),
        "mythical": (llama("--max-tokens 5"), "In place of --max-tokens, use -n"),
        "router": (f"{server} --models-preset my.ini", "`supervisorctl import my.ini`"),
        "folder": (f"{server} --models-dir .", "is a router"),
        "detached": (llama("> a.log 2>&1 &"), "redirection or & is left out"),
    }
    daemon = new_daemon().configure({name: unit for name, (unit, _) in expected.items()})
    units = json.loads(daemon.ctl("check", daemon.config, "--json").stdout)["units"]
    assert [unit["name"] for unit in units] == list(expected)
    for unit, (_, said) in zip(units, expected.values(), strict=True):
        assert [said in note for note in unit["notes"]] == ([True] if said else []), unit
