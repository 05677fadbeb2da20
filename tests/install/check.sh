#!/usr/bin/env bash
# Installs a build into a temporary prefix and checks it as a user would.
# Usage: check.sh library|c|units|manual|deb BUILD_FOLDER CMAKE COMPILER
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

check_c() {
  local library flags
  library=$(find "$prefix" -name 'libcuev.so.0')
  nm --dynamic --defined-only --format=just-symbols "$library" | grep -v '^_Z' | LC_ALL=C sort |
    diff "$here/c_symbols.txt" - || fail "the exported symbols are not those of c_symbols.txt"
  grep -oE '\bcuev_[a-z_]+\(' "$prefix/include/cuev/cuev.h" | tr -d '(' | LC_ALL=C sort |
    diff "$here/c_symbols.txt" - || fail "cuev.h does not declare those of c_symbols.txt"
  read -ra flags <<<"$(PKG_CONFIG_PATH=$(dirname "$library")/pkgconfig pkg-config --cflags --libs cuev)"
  cc -std=c99 -Wall -Wextra -Wpedantic -Werror "$here/../../examples/lines.c" "${flags[@]}" -o lines
  ./lines receive >received &
  printf 'one\n\ntwo é\n' | tee sent | ./lines send
  wait $!
  cmp sent received

  mkdir c-user
  printf '%s\n' 'cmake_minimum_required(VERSION 3.22)' 'project(user C)' 'find_package(cuev REQUIRED)' \
    "add_executable(lines $here/../../examples/lines.c)" 'target_link_libraries(lines cuev::cuev)' >c-user/CMakeLists.txt
  "$cmake" -S c-user -B c-user/build -DCMAKE_PREFIX_PATH="$prefix"
  "$cmake" --build c-user/build
}

completions_of() {
  COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
  _cuevctl
  echo "${COMPREPLY[*]}"
}

check_manual() {
  local page=$prefix/share/man/man1/cuevctl.1 word
  # shellcheck source=/dev/null
  source "$prefix/share/bash-completion/completions/cuevctl"
  [[ $(completions_of cuevctl r) == "record remove run" ]] || fail "it completes r as $(completions_of cuevctl r)"
  [[ $(completions_of cuevctl --socket run create --t) == "--timeout --timing" ]] || fail "it lacks create's options"
  [[ $(completions_of cuevctl run --) == "--help --socket --timeout --mps" ]] || fail "it has run's hidden options"
  [[ -z $(completions_of cuevctl run python --m) ]] || fail "it completes the job's options with its own"
  [[ -z $(completions_of cuevctl status --socket '') ]] || fail "it does not leave paths to the shell"
  command -v groff || { echo "skipped: groff is not installed"; exit 77; }
  [[ -z $(groff -man -ww -z "$page" 2>&1) ]] || fail "$(groff -man -ww -z "$page" 2>&1)"
  groff -man -Tascii -P-cbou -rHY=0 "$page" >text
  for word in $(completions_of cuevctl '') --exist-ok --mps TICKET 125; do
    grep -qwe "$word" text || fail "the manual lacks $word"
  done
}

# dpkg puts it in a folder here. old_system.sh installs it in a whole system.
check_deb() {
  command -v dpkg-shlibdeps || { echo "skipped: dpkg-dev is not installed"; exit 77; }
  "$(dirname "$cmake")/cpack" --config "$build/CPackConfig.cmake" -B packages
  dpkg-deb --field packages/cuev_*.deb Depends | grep 'libstdc++6'
  mkdir -p root/var/lib/dpkg/{info,updates} stubs
  ln -s /bin/true stubs/ldconfig # which would rewrite this machine's cache
  local dpkg=(env PATH="$work/stubs:$PATH:/usr/sbin:/sbin" dpkg --root="$work/root" --log=/dev/null "--force-depends,not-root,script-chrootless")
  "${dpkg[@]}" --install packages/cuev_*.deb
  grep -Fx 'ExecStart="/usr/bin/cuevd"' root/usr/share/systemd/user/cuevd.service
  grep -Fx 'ExecStart="/usr/bin/cuevd"' root/usr/lib/systemd/system/cuevd@.service
  ls root/usr/{include/cuev/cuev.h,share/man/man1/cuevctl.1,share/systemd/user/cuevd.socket}
  root/usr/bin/cuevctl run -- root/usr/bin/cuevctl create installed
  "${dpkg[@]}" --purge cuev
  [[ -z $(find root -type f -not -path 'root/var/*') ]] || fail "removing it leaves files"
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
