#!/usr/bin/env bash
# Installs the Python package into a fresh environment outside the checkout, and checks it as a user would.
# Usage: pip.sh wheel|sdist|git. It needs the network, and for the first two `python3 -m build`.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d /tmp/cuev-tmp-XXXXXX)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() { echo "FAILED: $*" >&2; exit 1; }

case $1 in
  wheel) python3 -m build --outdir dist "$root" && source=$(echo dist/*.whl) ;;  # by way of the sdist
  sdist) python3 -m build --outdir dist --sdist "$root" && source=$(echo dist/*.tar.gz) ;;
  git) source=git+file://$root ;;
esac
unset PYTHONPATH LD_LIBRARY_PATH
python3 -m venv env
PATH=$work/env/bin:$PATH

if [[ $1 == wheel ]]; then
  said=$(pip wheel -C cmake.define.CMAKE_DISABLE_FIND_PACKAGE_spdlog=ON "$root" 2>&1) && fail "it built without spdlog"
  [[ $said == *"apt-get install libspdlog-dev"* ]] || fail "the missing package is not named in: $said"
  [[ $said == *"conda install -c conda-forge spdlog"* ]] || fail "the way with no root is not given in: $said"
fi

pip install --quiet "$source"
python "$root/tests/install/installed.py"
pip install --quiet --no-compile numpy pytest
PYTHONPYCACHEPREFIX=$work/bytecode PYTHONDONTWRITEBYTECODE='' python -m pytest -q -m "not (cuda or simulated or frameworks)" "$root/tests/python"
echo "The package works when installed from its $1."
