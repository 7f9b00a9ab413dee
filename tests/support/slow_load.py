"""Commands whose server starts only once the test lets it."""

from tests.support.daemon import llama


def held_back(command):
    return f"""sh -c 'until [ -e go ]; do sleep 0.05; done; exec "$@"' sh {command}"""


def let_it_load(daemon):
    (daemon.folder / "go").touch()


def slow_load(flags=""):
    return held_back(llama(f"{flags} --port ${{PORT}}"))
