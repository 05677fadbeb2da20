#!/usr/bin/env bash
# Builds wheels that need only glibc 2.28, into dist/. It needs micromamba, mamba or conda, and no root.
# Usage: wheels.sh BUILD_FOLDER [PYTHON_VERSION...]
# There is one for each Python, since raising PeerLost in a blocked thread takes calls outside the stable ABI.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$1/wheels
shift
[[ $# -gt 0 ]] || set -- 3.10 3.11 3.12 3.13 3.14 3.15
# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
unset PYTHONPATH

tools=$work/tools
machine=$(uname -m)
platform=linux-${machine/x86_/}
conda_install "$tools" "gxx_$platform=13" "sysroot_$platform=2.28" cmake ninja patchelf python=3.12 pip \
  libboost-headers nlohmann_json cli11 fmt 'spdlog>=1.11'
"$tools/bin/python" -m pip install --quiet auditwheel
headers=$work/cuda/nvidia/cu13/include
[[ -d $headers ]] ||
  "$tools/bin/python" -m pip install --quiet --target "$work/cuda" --requirement "$root/scripts/requirements/cuda-headers.txt"

# The systems that have glibc 2.28 have a C++ library that is too old.
export CXX=$tools/bin/$machine-conda-linux-gnu-g++ LDFLAGS='-static-libstdc++' CMAKE_PREFIX_PATH=$tools PATH=$tools/bin:$PATH
for version in "$@"; do
  conda_install "$work/python$version" "python=$version" pip
  rm -rf "$work/unchecked"
  # They share a build folder, in which only the module differs.
  "$work/python$version/bin/python" -m pip wheel --no-deps --wheel-dir "$work/unchecked" "$root" \
    -C "build-dir=$work/objects" -C "cmake.define.CUEV_CUDA_INCLUDE_DIR=$headers" -C "cmake.define.CUEV_NVTX_INCLUDE_DIR=$headers"
  auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$root/dist" "$work"/unchecked/*.whl
done
