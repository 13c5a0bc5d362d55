#!/usr/bin/env bash
# Run Windows' Python on this checkout, under Wine. For example: tools/wine.sh -m drypoint demo
# It needs wine and micromamba. The first run puts Python and its Windows wheels in $WINDOWS.
set -euo pipefail

WINDOWS=${WINDOWS:-${XDG_CACHE_HOME:-$HOME/.cache}/drypoint-windows}
root=$(cd "$(dirname "$0")/.." && pwd)
export WINEPREFIX=$WINDOWS/prefix WINEDEBUG=-all
export KMP_AFFINITY=disabled  # torch's OpenMP needs this under Wine 8
# Microsoft's runtimes, which come with Python: on Wine's own, torch crashes as it raises errors. A crash opens no debugger.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d"

install() {
    python3 -m pip install --quiet --no-compile --only-binary :all: --platform win_amd64 --python-version 3.11 \
        --target "$WINDOWS/python/Lib/site-packages" "$@"
}

if [[ ! -e $WINDOWS/ready ]]; then
    # Later Pythons ask WMI about the system, which Wine 8 cannot answer.
    micromamba create --yes --quiet --prefix "$WINDOWS/python" --platform win-64 --channel conda-forge python=3.11
    # pip would choose torch's dependencies for Linux, so they are named here.
    install --no-deps torch==2.13.0
    install numpy==1.26.4 llvmlite filelock fsspec jinja2 networkx sympy typing_extensions \
        pytest colorama safetensors==0.4.2  # later builds need a library that Wine 8 lacks
    wine winecfg -v win10
    touch "$WINDOWS/ready"
fi >&2

# Wine shows Linux's files as drive Z. Its Python wants pipes, and no terminal.
export PYTHONPATH="Z:$root/src;Z:$root"
wine "$WINDOWS/python/python.exe" "$@" </dev/null 2>&1 | cat
