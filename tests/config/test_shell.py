import json
import os
import subprocess
import sys

import pytest

from supervisor.config.shell import read_script

REPORTER = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]))
"""
PASTED = [
    "server -m a.gguf \\\n  -c 16000 \\\n\t-ub 2048\n",
    r"""server --chat-template-kwargs '{"enable_thinking": false}' --x "{\"a\": \"b c\"}" """,
    r"""server -ot "blk\.(2[0-9]|3[0-9])\.ffn_.*_exps\.weight$=CPU" -ot 'a\.b$' -ot a\\.b""",
    "server ~ ~/m.gguf '~/n' a~b --m=~/o",
    "#!/usr/bin/env bash\nset -euo pipefail\n# it's a comment\nexport A=1 B='x y'\nexec server -c 1 # why\n",
    'A=1 B="$A 2" server "" a#b',
    "A=private\nserver $A",
    "A=1; export A; server",
    "env A=1 server -c 1",
    'M="my model"\nF="-c 1  -b 2"\nE=\nserver "$M" $F $E "$E" x$F "$@"',
    r'server $HOME/My\ Models/a.gguf $HOME/"b c" ${HOME}/d',
    'server ${M:-${HOME}/m} "${M:-a b}" ${1:-8} ${M-x} ${M:+y}',
    "export A=/cuda${A:+:${A}} B=/bin${HOME:+:${HOME}}\nserver",
    "export A=~/a:~/b LD_LIBRARY_PATH=/cuda:$LD_LIBRARY_PATH\nserver",
    'cd sub && server "$PWD/m"',
    "cd sub || exit 1\nserver -c 1 || exit",
    "set -e;export A=1;export B=2;cd sub;server 'a;b' c\\;d",
    "server 'two\nlines' \"a\\\nb\" c\\\nd 'it'\\''s' \"\\$5\" e\\ f",
    "server -c 1 \\\n  # -b 2",
]


@pytest.mark.parametrize("text", PASTED)
def test_a_pasted_command_means_what_it_means_to_bash(text, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "server").write_text(REPORTER)
    (tmp_path / "server").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": os.environ["HOME"], "PWD": str(tmp_path)}
    output = subprocess.check_output(["bash", "-c", text], env=environ, cwd=tmp_path, stdin=subprocess.DEVNULL)
    args, env, cwd = json.loads(output)

    script = read_script(text, environ)

    assert script.argv == ["server", *args]
    assert script.env == {name: env[name] for name in ("A", "B", "LD_LIBRARY_PATH") if name in env}
    assert str(tmp_path / (script.cwd or ".")) == cwd


def test_a_flags_value_keeps_its_semicolons():
    assert read_script("server --samplers top_k;top_p; echo", {}).argv == ["server", "--samplers", "top_k;top_p"]


def test_a_variable_that_came_from_the_environment_needs_no_export():
    assert read_script("A=new\nserver", {"A": "old"}).env == {"A": "new"}


@pytest.mark.parametrize("between", ["\\  \n", "\\\n # -b 2 \\\n", "\\ # why\n", "\n", "# why\n"])
def test_slips_between_lines_lose_no_flag(between):
    assert read_script(f"server -c 1 {between} -t 2", {}).argv == ["server", "-c", "1", "-t", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("server -m $MODEL_PATH", "$MODEL_PATH is not set"),
        ("server -t $(nproc)", "would run a command"),
        ("server 2>&1 | tee log", "'2>' needs a shell"),
        ("server &", "'&' needs a shell"),
        ("source env.sh\nserver", "'source' needs a shell"),
        ("ARGS=(-c 1)\nserver", "the array ARGS"),
        ("server ${M%.gguf}", "only ${NAME}"),
        ("server $'a\\n'", "use plain quotes"),
        ("server \\\n --api-key 'secret", "line 2 is never closed"),
        ("# note\nserver --api-key\nsecret", "second command on its line 3"),
        ("server --api-key “secret”", "typographic"),
        ("export A=1", "no command"),
    ],
)
def test_what_only_a_shell_could_do_is_refused(text, message):
    with pytest.raises(ValueError) as refusal:  # noqa: PT011
        read_script(text, {})
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)
