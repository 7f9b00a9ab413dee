# shellcheck shell=sh
# Sourced by contrib/test, contrib/demo and contrib/bench/run, right after they have changed to the root of the checkout.

fail() {
    echo "$*" >&2
    exit 1
}

if [ -n "${LLAMA_SERVER:-}" ]; then
    program=$(cd "$OLDPWD" && found=$(command -v "$LLAMA_SERVER") && realpath -s "$found") || program=
    [ -f "$program" ] && [ -x "$program" ] || fail "LLAMA_SERVER=$LLAMA_SERVER is not a program."
    LLAMA_SERVER=$program
fi

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if is_new_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    found=$("${PYTHON:-python3}" --version 2>/dev/null) || found="none"
    fail "llama-supervisor needs Python 3.11 or newer (found: $found). Install one, or name it with PYTHON=/path/to/python."
}

make_venv() {
    python=$(find_python) || exit 1
    echo "Making .venv with $("$python" --version)" >&2
    "$python" -m venv --clear .venv ||
        fail "Could not make .venv. On Debian and Ubuntu, Python needs the python3-venv package for that."
}

# A venv holds absolute paths, so a checkout that has moved needs a new install too.
wanted_install() {
    pwd -P
    cat pyproject.toml
}

is_installed() {
    [ "$(cat ".venv/installed-$1" 2>/dev/null)" = "$(wanted_install)" ]
}

# set_up EXTRA: leaves the project installed in .venv with that extra.
set_up() {
    is_new_enough .venv/bin/python || make_venv
    if is_installed "$1" || is_installed test; then # the test extra includes the others
        return
    fi
    .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip ||
        fail ".venv has no pip. On Debian and Ubuntu, install the python3-venv package."
    .venv/bin/python -m pip install --quiet --disable-pip-version-check -e ".[$1]"
    wanted_install >".venv/installed-$1"
}
