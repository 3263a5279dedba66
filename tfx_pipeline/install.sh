#!/usr/bin/env bash
# Makes a virtual environment with the tfx and spark extras: install.sh FOLDER [MORE PACKAGES]...
#
# TFX's wheels need glibc 2.39. On an older system they are installed as they are, and the
# environment gets its own copy of Python, which loads conda-forge's glibc instead of the system's.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
venv=$(realpath -m "${1:?Name the folder of the environment}")
needed=2.39
# The newest Python that TFX installs on.
python=3.13

fail() { echo "error: $1" >&2; exit 1; }

command -v g++ >/dev/null || fail "TFX builds pyfarmhash, which needs g++: apt-get install g++"
glibc=$(getconf GNU_LIBC_VERSION | cut -d " " -f 2)
too_old=$(printf '%s\n' "$needed" "$glibc" | sort --version-sort --check=quiet || echo yes)
if [[ $too_old ]] && ! command -v micromamba >/dev/null; then
    fail "glibc is $glibc, and TFX needs $needed. Install micromamba, which fetches a newer one."
fi

"$project/scripts/venv.sh" "$python" "$venv"
"$venv/bin/uv" pip install --quiet --upgrade --python "$venv" \
    ${too_old:+--python-platform x86_64-manylinux_2_39} -e "$project[tfx,spark]" "${@:2}"
[[ $too_old && -L $venv/bin/python ]] || exit 0

compat=$venv/compat
libraries=$compat/x86_64-conda-linux-gnu/sysroot/lib64
[[ -x $compat/bin/patchelf ]] || micromamba create --quiet --yes --prefix "$compat" \
    --override-channels --channel conda-forge libstdcxx "sysroot_linux-64=$needed" patchelf
original=$("$venv/bin/python" -c 'import sys; print(sys._base_executable)')
python_libraries=$("$venv/bin/python" -c 'import sys; print(sys.base_prefix)')/lib
copy=$venv/bin/python-patched
cp --dereference "$original" "$copy"
# Loaded at the start, so that no wheel finds the system's older ones first.
for name in libm.so.6 libstdc++.so.6 libgcc_s.so.1 libpthread.so.0 libdl.so.2 librt.so.1 libutil.so.1; do
    "$compat/bin/patchelf" --add-needed "$name" "$copy"
done
"$compat/bin/patchelf" --set-interpreter "$libraries/ld-linux-x86-64.so.2" --force-rpath \
    --set-rpath "$libraries:$compat/lib:$python_libraries:/usr/lib/x86_64-linux-gnu" "$copy"
mv --force "$copy" "$venv/bin/python"
for alias in "$venv"/bin/python3*; do ln --symbolic --force python "$alias"; done
