#!/usr/bin/env bash
# Builds .venv (or $VENV), or adds extras to it: tools/install.sh [EXTRAS]. Never removes a package.
# With --tools as the only argument, prints the paths of uv and Python 3.12 instead.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

find_uv() {
  command -v uv && return
  if [ ! -x .tools/bin/uv ]; then
    echo "Getting uv" >&2
    # Some systems have pip but no venv module, and some the other way round.
    { python3 -m venv .tools && .tools/bin/python -m pip install --quiet uv; } >&2 ||
      { rm -rf .tools && python3 -m pip install --quiet --target .tools uv; } >&2 ||
      { echo "Cannot install uv with python3. Install uv, or python3's venv module, and try again." >&2; exit 1; }
  fi
  echo "$PWD/.tools/bin/uv"
}

# megatron-core needs Python 3.12, and requirements.txt was resolved for it.
find_python() {
  "$uv" python find --system --no-project 3.12 2>/dev/null && return
  for python in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
    [ -x "$python" ] && echo "$python" && return
  done
  "$uv" python install 3.12 >&2 && "$uv" python find --system --no-project 3.12 && return
  echo "Python 3.12 was not found and could not be downloaded. Install it, and try again." >&2
  exit 1
}

export UV_SYSTEM_CERTS="${UV_SYSTEM_CERTS:-1}"
uv=$(find_uv)
if [ "${1:-}" = --tools ]; then
  echo "$uv"
  find_python
  exit
fi
if [ ! -x "$venv/bin/python" ]; then
  python=$(find_python)
  "$uv" venv --quiet --python "$python" "$venv"
fi
echo "Installing megarl${1:+ with $1} into $venv (several GB the first time)"
# Compile bytecode now. Where the environment is read-only, every process of a run would otherwise compile it again.
export UV_COMPILE_BYTECODE="${UV_COMPILE_BYTECODE:-1}"
"$uv" pip install --quiet --python "$venv" --constraints requirements.txt --editable ".${1:+[$1]}"
