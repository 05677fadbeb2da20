# shellcheck shell=bash disable=SC2034,SC2154
# Finds or installs what cuev needs. Expects $build; sets $cuda_headers, $clang_format and $clang_tidy.
# Python modules that are missing go under $build, and onto the PYTHONPATH.
# When nothing is missing, it uses no network and needs no privilege.

# Formatting differs between releases, so one is preferred wherever the distribution has it. CI builds with it too.
clang_version=16
# With older sanitizers, a child can hang if it is forked while another thread allocates. CMakePresets.json
# names this one too.
sanitizer_version=19
# Older releases of clang-tidy also walk the system's headers, which takes three times as long.
tidy_version=22

requirements=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/requirements
missing=()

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

want_deb() {
  want_program dpkg-shlibdeps dpkg-dev
  want_program file file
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
  want_program cargo-clippy rust-clippy
  want_program rustfmt rustfmt
  clang_format=clang-format-$clang_version
  clang_tidy=clang-tidy-$tidy_version
  want_program "$clang_format" "$clang_format"
  want_program "$clang_tidy" "$clang_tidy|clang-tidy-$clang_version"
}

# Elsewhere the tests that need systemd, Spin, promtool, Rust, groff, dpkg or PyTorch say that they were skipped.
want_ci() {
  want_program systemd-analyze systemd
  want_program spin spin
  want_program groff groff-base
  want_deb
  want_program cargo cargo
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

pip_install() { python3 -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

pip_folder() { echo "$build/pip/$(python3 -c 'import sys; print(sys.implementation.cache_tag)')-$1"; }

have_package() { python3 -c 'import importlib.metadata, sys; importlib.metadata.version(sys.argv[1])' "$1" 2>/dev/null; }

absent_from() {
  local wanted
  grep -v '^#' "$requirements/$1.txt" | while read -r wanted; do have_package "${wanted%==*}" || echo "$wanted"; done
}

install_modules() {
  local folder absent
  folder=$(pip_folder "$1")
  export PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH}
  [[ -n $(absent_from "$1") ]] || return 0
  rm -rf "$folder" # pip cannot add to one without losing the programs in it
  mapfile -t absent < <(absent_from "$1")
  have_module pip || { missing=(python3-pip) && install_packages; }
  echo "Installing ${absent[*]} into $folder"
  pip_install --target "$folder" "${absent[@]}"
}

# Its folder is not put on the PYTHONPATH.
install_oldest_torch() {
  local folder libraries=() list=$requirements/oldest-torch.txt
  folder=$(pip_folder oldest-torch)
  if cmp -s "$list" "$folder/installed"; then return 0; fi
  echo "Installing the oldest PyTorch into $folder" >&2
  rm -rf "$folder"
  pip_install --no-deps --target "$folder" --requirement "$list"
  # PyPI's build does not load without these, even with no GPU.
  mapfile -t libraries < <(sed -n 's/^Requires-Dist: \(nvidia-[^ ]*\) *(\?\(==[0-9.]*\)[ )]*;/\1\2 ;/p' \
    "$folder"/torch-*.dist-info/METADATA)
  [[ ${#libraries[@]} -eq 0 ]] ||
    pip_install --no-deps --target "$folder" "${libraries[@]}" nvidia-nvjitlink-cu12==12.1.105
  cp "$list" "$folder/installed"
}

install_system_packages() {
  local group
  missing=()
  for group in "$@"; do "want_$group"; done
  [[ ${#missing[@]} -eq 0 ]] || install_packages >&2
}

install_missing() {
  local group
  install_system_packages "$@"
  for group in "$@"; do [[ ! -e $requirements/$group.txt ]] || install_modules "$group" >&2; done
  find_cuda_headers && return 0
  echo "There is no CUDA toolkit: fetching its headers from NVIDIA's wheels" >&2
  pip_install --no-deps --only-binary :all: --upgrade --target "$build/cuda" --requirement "$requirements/cuda-headers.txt" >&2
  find_cuda_headers
}
