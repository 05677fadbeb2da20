# shellcheck shell=bash disable=SC2034,SC2154
# Finds or installs what cuev needs. Expects $build; sets $cuda_headers, $clang_format and $clang_tidy.
# Python modules that are missing go under $build, and onto the PYTHONPATH.
# When nothing is missing, it uses no network and needs no privilege.

# Formatting differs between releases, so one is preferred wherever the distribution has it.
clang_version=16
# With older sanitizers, a child can hang if it is forked while another thread allocates.
sanitizer_version=19
# Older releases of clang-tidy also walk the system's headers, which takes three times as long.
tidy_version=22
# CUDA 12's wheels had a suffix; these are the plain ones, from NVIDIA.
cuda_wheels=(nvidia-cuda-runtime==13.0.96 nvidia-nvtx==13.0.85)

missing=()
# The modules that each group needs from pip. The checkers are pinned, since their findings differ between releases.
declare -A python_modules=(
  [test]="nanobind numpy pytest"
  [lint]="ruff==0.17.8 mypy==2.5.0"
  [ci]="build torch==2.16.0 torchvision accelerate lightning transformers matplotlib psutil"
)
# The oldest PyTorch that pyproject.toml allows, and what goes with it. The `ci` group has their Python dependencies.
oldest_torch=(torch==2.4.0 torchvision==0.19.0 accelerate==1.0.1)

have_program() { command -v "$1" >/dev/null; }

have_header() {
  local folder folders
  IFS=: read -ra folders <<<"/usr:/usr/local:${CMAKE_PREFIX_PATH:-}"
  for folder in "${folders[@]}"; do
    [[ -e $folder/include/$1 ]] && return 0
  done
  return 1
}

have_module() { python3 -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]).origin)' "$1" 2>/dev/null; }

have_test_libraries() { have_header gtest/gtest.h && have_header gmock/gmock.h; }

# A package is given as alternatives, "best|next".
want_program() { have_program "$1" || missing+=("$2"); }
want_header() { have_header "$1" || missing+=("$2"); }

find_cuda_headers() {
  local folder
  for folder in "${CUDA_HOME:-}" "${CUDA_PATH:-}" /usr/local/cuda /opt/cuda /usr "$build/cuda/nvidia/cu13"; do
    cuda_headers=$folder/include
    [[ -n $folder && -d $cuda_headers/nvtx3 ]] && grep -qs PFN_cuCtxGetId_v12000 "$cuda_headers/cudaTypedefs.h" && return 0
  done
  return 1
}

want_build() {
  want_program "${CXX:-c++}" g++
  want_program cmake cmake
  want_program ninja ninja-build
  want_header boost/asio.hpp "libboost1.81-dev|libboost-dev"
  want_header nlohmann/json.hpp nlohmann-json3-dev
  want_header CLI/CLI.hpp libcli11-dev
  want_header fmt/format.h libfmt-dev
  want_header spdlog/spdlog.h libspdlog-dev
  find_cuda_headers || have_module pip || missing+=(python3-pip)
}

want_test() {
  want_header gtest/gtest.h libgtest-dev
  want_header gmock/gmock.h libgmock-dev
  want_program pkg-config pkg-config
  python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    missing+=(python3-dev)
}

want_bench() { want_header benchmark/benchmark.h libbenchmark-dev; }

want_sanitize() {
  want_program "clang++-$sanitizer_version" "clang-$sanitizer_version"
  want_program "llvm-symbolizer-$sanitizer_version" "llvm-$sanitizer_version"
  compgen -G "/usr/lib/llvm-$sanitizer_version/lib/clang/*/lib/linux/libclang_rt.fuzzer-*" >/dev/null ||
    missing+=("libclang-rt-$sanitizer_version-dev")
}

want_lint() {
  want_program shellcheck shellcheck
  clang_format=clang-format-$clang_version
  clang_tidy=clang-tidy-$tidy_version
  want_program "$clang_format" "$clang_format"
  want_program "$clang_tidy" "$clang_tidy|clang-tidy-$clang_version"
}

# Elsewhere the tests that need systemd, Spin, promtool or PyTorch say that they were skipped.
want_ci() {
  want_program systemd-analyze systemd
  want_program spin spin
  want_program promtool "promtool|prometheus"
  have_module ensurepip || missing+=(python3-venv)
  want_program "clang++-$clang_version" "clang-$clang_version"
}

as_root() {
  if [[ $EUID -eq 0 ]]; then "$@"; else sudo "$@"; fi
}

install_packages() {
  if ! have_program apt-get; then
    echo "Install your system's equivalents of these Debian packages, then try again: ${missing[*]}"
    exit 1
  fi
  as_root apt-get update -qq
  local wanted packages=()
  for wanted in "${missing[@]}"; do
    if [[ $wanted == *'|'* && -z $(apt-cache madison "${wanted%%|*}") ]]; then wanted=${wanted#*|}; fi
    packages+=("${wanted%%|*}")
  done
  echo "Installing ${packages[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
}

install_modules() {
  local folder wanted absent=()
  folder=$build/pip/$(python3 -c 'import sys; print(sys.implementation.cache_tag)')-$1
  export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
  for wanted in ${python_modules[$1]}; do have_module "${wanted%==*}" || absent+=("$wanted"); done
  [[ ${#absent[@]} -gt 0 ]] || return 0
  have_module pip || { missing=(python3-pip) && install_packages; }
  echo "Installing ${absent[*]} into $folder"
  python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$folder" "${absent[@]}"
}

# Sets $oldest_torch_folder, which is not put on the PYTHONPATH.
install_oldest_torch() {
  oldest_torch_folder=$build/pip/$(python3 -c 'import sys; print(sys.implementation.cache_tag)')-oldest-torch
  [[ $(cat "$oldest_torch_folder/installed" 2>/dev/null) != "${oldest_torch[*]}" ]] || return 0
  echo "Installing ${oldest_torch[*]} into $oldest_torch_folder" >&2
  rm -rf "$oldest_torch_folder"
  local libraries=()
  local pip=(python3 -m pip install --quiet --disable-pip-version-check --no-deps --no-compile)
  "${pip[@]}" --target "$oldest_torch_folder" "${oldest_torch[@]}"
  # PyPI's build does not load without these, even with no GPU.
  mapfile -t libraries < <(sed -n 's/^Requires-Dist: \(nvidia-[^ ]*\) *(\?\(==[0-9.]*\)[ )]*;/\1\2 ;/p' \
    "$oldest_torch_folder"/torch-*.dist-info/METADATA)
  [[ ${#libraries[@]} -eq 0 ]] ||
    "${pip[@]}" --target "$oldest_torch_folder" "${libraries[@]}" nvidia-nvjitlink-cu12==12.1.105
  # Compiles only what is used. The tests write no bytecode, so each would do it again.
  PYTHONDONTWRITEBYTECODE='' PYTHONPATH=$oldest_torch_folder:$PYTHONPATH python3 -c 'import accelerate, torchvision'
  echo "${oldest_torch[*]}" >"$oldest_torch_folder/installed"
}

install_missing() {
  local group
  for group in "$@"; do "want_$group"; done
  [[ ${#missing[@]} -eq 0 ]] || install_packages >&2
  for group in "$@"; do [[ -z ${python_modules[$group]:-} ]] || install_modules "$group" >&2; done
  find_cuda_headers && return 0
  echo "There is no CUDA toolkit: fetching its headers from ${cuda_wheels[*]}" >&2
  python3 -m pip install --quiet --no-deps --only-binary :all: --upgrade --target "$build/cuda" "${cuda_wheels[@]}" >&2
  find_cuda_headers
}
