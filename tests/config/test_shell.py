import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from supervisor.config.shell import Script, detaches, read_script, read_words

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
    """env 'A=a b' "B={\\"c\\": 1}" server 'C=d e'""",
    'V="A=1 B=2"\nexec env $V server',
    'export "A=a b" B=1\nserver',
    'HERE="$(cd "$(dirname "$0")" && pwd)"\nserver -m "$HERE/a b.gguf"',
    'D=$( cd -- "$( dirname -- "${BASH_SOURCE[0]:-$0}" )/sub/.." &> /dev/null && pwd -P )\nserver $D/m',
    'cd "$(dirname "$(readlink -f "$0")")/sub" || exit\nserver "$(pwd)" $(realpath ../m)',
    "N=4\nserver -t $(nproc) -c $(( 32*1024 )) $((2**15)) \"$(( ($N + N) / 3 - $(nproc) ))\" '$(nproc)'",
]


@pytest.mark.parametrize("text", PASTED)
def test_a_pasted_command_means_what_it_means_to_bash(text, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "server").write_text(REPORTER)
    (tmp_path / "server").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": os.environ["HOME"], "PWD": str(tmp_path)}
    (tmp_path / "start.sh").write_text(text)
    output = subprocess.check_output(
        ["bash", tmp_path / "start.sh"], env=environ, cwd=tmp_path, stdin=subprocess.DEVNULL
    )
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
    "ending",
    [
        " \\\n > /tmp/a.log 2>&1 &",
        "&",
        " &>>$(date).log </dev/null & disown",
        " 2>&1 | tee -a log",
        " |& tee log\nwait",
    ],
)
def test_an_ending_that_only_detaches_the_server_is_left_out(ending):
    assert read_script(f"server -c 1{ending}", {}).argv == ["server", "-c", "1"]
    assert detaches(f"server -c 1{ending}")


def test_an_operator_in_quotes_or_in_a_skipped_line_detaches_nothing():
    text = "echo starting > log\nserver -r '>' -r \\& http://host?a&b"
    assert (read_script(text, {}).argv, detaches(text)) == (["server", "-r", ">", "-r", "&", "http://host?a&b"], False)


def test_other_commands_keep_their_refusal_of_a_redirection():
    with pytest.raises(ValueError, match="needs a shell"):
        read_words("cat >> log", {})


def test_the_lines_of_a_systemd_service():
    text = '[Service]\nUser=ai\nEnvironment="A=a b" B=1\nWorkingDirectory=/srv\nExecStart=/opt/server \\\n -c 1'
    assert read_script(text, {}) == Script(["/opt/server", "-c", "1"], {"A": "a b", "B": "1"}, Path("/srv"))


def test_a_whole_service_in_any_order():
    text = """
        [Unit]
        Description=Chat server
        [Service]
        ExecStart=/opt/server
            --size=$SIZE
        Environment=SIZE=1
        Restart=always
        [Install]
        WantedBy=default.target
    """
    assert read_script(text, {}) == Script(["/opt/server", "--size=1"], {"SIZE": "1"})


def test_outside_a_service_its_words_are_plain_variables():
    script = read_script("WorkingDirectory=/srv\nEnvironment=live $WorkingDirectory/server", {})
    assert script == Script(["/srv/server"], {"Environment": "live"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("server -m $MODEL_PATH", "$MODEL_PATH is not set"),
        ('server \\\n --api-key "$(cat secret)"', "on its line 2, $(cat ...) would run a command"),
        ("A=1\nB=`hostname`\nserver", "on its line 2, '`' would run a command"),
        ("server -c $(( 1 / 0 ))", "only whole numbers"),
        ("server -c $(( 9 ** 9 ** 9 ))", "only whole numbers"),
        ("server -c $(( 1.5 * 2 ))", "only whole numbers"),
        ("server -c $(( N * 2 ))", "$N is not set"),
        ("server 2>&1 | grep secret", "'2>' needs a shell"),
        ("server > log -c 1", "'>' needs a shell"),
        ("server & other", "'&' needs a shell"),
        ("server -c 1 &\nother", "second command on its line 2"),
        ("EnvironmentFile=/etc/secret\nExecStart=server", "EnvironmentFile on its line 1"),
        ("ExecStart=server\nExecStartPre=/bin/prepare", "ExecStartPre on its line 2"),
        ("server -m $(dirname ${env.MODEL})/a.gguf", "write it as $MODEL there"),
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
