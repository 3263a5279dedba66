#!/usr/bin/env bash
# Makes a virtual environment that has uv: venv.sh PYTHON_VERSION DIRECTORY
#
# It takes that Python from the path, or else fetches it from conda-forge into .pythons/.
set -euo pipefail
version=$1
venv=$2
conda_prefix=$(cd "$(dirname "$0")/.." && pwd)/.pythons/$version

# Debian splits venv and the headers off its Python, and a pyenv shim may lead nowhere.
print_if_usable() {
    PYENV_VERSION=$version "$1" -c "
import ensurepip, os, sys, sysconfig
assert sysconfig.get_python_version() == '$version'
assert not sysconfig.get_config_var('Py_GIL_DISABLED')
assert os.path.exists(sysconfig.get_path('include') + '/Python.h')
print(sys.executable)" 2>/dev/null
}

find_python() {
    local candidate conda
    while read -r candidate; do
        print_if_usable "$candidate" && return
    done < <(type -ap "python$version" python3; echo "$conda_prefix/bin/python")
    if conda=$(type -p micromamba || type -p mamba || type -p conda); then
        echo "Fetching Python $version from conda-forge" >&2
        "$conda" create --quiet --yes --prefix "$conda_prefix" --override-channels \
            --channel conda-forge "python=$version" python-gil >&2
        print_if_usable "$conda_prefix/bin/python" && return
    fi
    echo "error: tfreq needs Python $version with its venv module and headers, so put" \
        "python$version on the path, or install micromamba and make will fetch it." >&2
    return 1
}

if ! print_if_usable "$venv/bin/python" >/dev/null; then
    python=$(find_python)
    # An environment of another Python cannot be upgraded in place.
    [[ -f $venv/pyvenv.cfg ]] && clear_flag=--clear
    "$python" -m venv ${clear_flag:-} "$venv"
fi
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --upgrade uv
