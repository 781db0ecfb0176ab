# Sourced by the other scripts. `ensure_environment [GROUP...]` makes .venv, installs the named
# requirements/GROUP.txt files, and builds ucomm there if its compiled sources have changed.
# It sets ROOT and PYTHON. UCOMM_PYTHON names the interpreter to start from.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv  # a script may point these three elsewhere
BUILD=$ROOT/build
PYTHON=$VENV/bin/python

base_python() {
    local candidate
    for candidate in ${UCOMM_PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "ucomm needs Python 3.11 or later; set UCOMM_PYTHON to one" >&2
    return 1
}

# from_conda_forge NAME PACKAGE: install it in .envs/NAME, unless that has been done.
from_conda_forge() {
    local prefix=$ROOT/.envs/$1 conda
    [ -s "$prefix/conda-meta/history" ] && return
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    "${conda:?is needed for $2 of conda-forge: install micromamba}" create --yes --quiet \
        --prefix "$prefix" --override-channels --channel conda-forge "$2" >&2
}

# python_of_version 3.N: the path of such an interpreter, from PATH, pyenv or conda-forge.
python_of_version() {
    local candidate
    for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    from_conda_forge "python-$1" "python=$1" && echo "$ROOT/.envs/python-$1/bin/python"
}

version_of_python() {
    "$1" -c 'import sysconfig; print(sysconfig.get_python_version())'
}

# once NAME FINGERPRINT COMMAND...: run the command unless it has succeeded with this fingerprint.
once() {
    local name=$1 fingerprint=$2 stamp=$VENV/$1.stamp log=$VENV/$1.log
    shift 2
    [ "$(cat "$stamp" 2>/dev/null)" = "$fingerprint" ] && return
    echo "Preparing ${VENV#"$ROOT"/}: $name" >&2
    if ! "$@" >"$log" 2>&1 </dev/null; then
        tail -n 60 "$log" >&2
        return 1
    fi
    echo "$fingerprint" >"$stamp"
}

source_fingerprint() {
    cd "$ROOT"
    find src -name '*.py' | sort
    find src pyproject.toml CMakeLists.txt -type f \
        \( -name '*.p[xy][dx]' -o -name '*.[ch]' -o -name '*.toml' -o -name '*.txt' \) |
        sort | xargs cat scripts/cythonize.py
}

ensure_environment() {
    local group file base
    if [ ! -x "$VENV/bin/pip" ]; then
        base=$(base_python) && "$base" -m venv "$VENV" || return 1
    fi
    export PATH=$VENV/bin:$PATH
    for group in build "$@"; do
        file=$ROOT/requirements/$group.txt
        once "$group-requirements" "$(cksum <"$file")" "$PYTHON" -m pip install -r "$file" || return 1
    done
    once compiling "$(source_fingerprint | cksum)" \
        "$PYTHON" -m pip install --no-build-isolation --editable "$ROOT" \
        --config-settings "build-dir=$BUILD" || return 1
    # Under PYTHONDONTWRITEBYTECODE, every rank would compile these as it starts.
    "$PYTHON" -m compileall -q "$ROOT"/{src,tests/support,tests/gpu/stand_ins} >&2
}
