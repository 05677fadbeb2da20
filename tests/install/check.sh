#!/usr/bin/env bash
# Installs a build into a temporary prefix and checks it as a user would.
# Usage: check.sh library|units BUILD_FOLDER CMAKE COMPILER
set -euo pipefail
what=$1 build=$2 cmake=$3 compiler=$4
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d /tmp/cuev-tmp-XXXXXX)
prefix=$work/prefix
export CUEV_SOCKET=$work/socket
unset CUEV_AUTOSTART LD_LIBRARY_PATH

fail() { echo "FAILED: $*" >&2; exit 1; }

# The process that has this test's private socket locked.
daemon_pid() {
  [[ -e $CUEV_SOCKET.lock ]] || return 0
  { find /proc/[0-9]*/fd -lname "$CUEV_SOCKET.lock" -print -quit 2>/dev/null || true; } | cut -d/ -f3
}

stop_daemon() {
  local pid
  pid=$(daemon_pid)
  [[ -n $pid ]] || return 0
  kill "$pid"
  while [[ -e /proc/$pid/exe ]]; do sleep 0.01; done
}
trap 'stop_daemon; rm -rf "$work"' EXIT

check_program_starts_the_installed_daemon() {
  [[ $("$1") == "ticket 1" ]] || fail "$1 did not work"
  [[ $(readlink "/proc/$(daemon_pid)/exe") == "$prefix/bin/cuevd" ]] || fail "$1 started some other daemon"
  stop_daemon
}

check_library() {
  local library file needed
  library=$(find "$prefix" -name 'libcuev.so.0')
  [[ -n $library ]] || fail "there is no versioned library"
  [[ -z $(find "$prefix" -name 'libcuda*') ]] || fail "the simulated driver is installed"
  if grep -rE --exclude asio.hpp '#include <(boost|cuda)' "$prefix/include"; then fail "a public header needs Boost or CUDA"; fi
  for file in "$library" "$prefix"/bin/{cuevd,cuevctl,cuev-ipc-demo}; do
    needed=$(readelf -d "$file" | grep NEEDED)
    if grep -vE '\[(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuev)\.so|ld-linux)' <<<"$needed"; then
      fail "$file needs more than the C and C++ runtimes"
    fi
  done
  "$prefix/bin/cuev-ipc-demo" --version
  "$prefix/bin/cuevctl" --version

  cp -r "$here/user" "$work/user"
  "$cmake" -S "$work/user" -B "$work/user/build" -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_CXX_COMPILER="$compiler"
  "$cmake" --build "$work/user/build"
  check_program_starts_the_installed_daemon "$work/user/build/user"

  local flags
  read -ra flags <<<"$(PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs cuev)"
  "$compiler" -std=c++20 "$work/user/user.cpp" "${flags[@]}" -o "$work/by-pkg-config"
  check_program_starts_the_installed_daemon "$work/by-pkg-config"
}

# systemd-analyze only warns about most mistakes, so any word about our units is a failure.
verify() {
  local said
  said=$(XDG_RUNTIME_DIR=$work systemd-analyze verify "$@" 2>&1) || fail "$said"
  if grep -E "cuevd|cuev-mps" <<<"$said"; then fail "systemd has complaints"; fi
}

check_units() {
  command -v systemd-analyze || { echo "skipped: systemd is not installed"; exit 77; }
  grep -Fx "ExecStart=\"$prefix/bin/cuevd\"" "$prefix/share/systemd/user/cuevd.service"
  verify --user "$prefix"/share/systemd/user/{cuevd.socket,cuevd.service,cuev-mps.service}
  verify "$prefix/lib/systemd/system/cuevd@daemon.service"
}

"$cmake" --install "$build" --prefix "$prefix"
cd "$work"
"check_$what"
