#!/usr/bin/env bash
# Verifies a Spin model exhaustively, or shows that a seeded fault violates the property that the model lists
# for it. With CUEV_MODEL_TRACE=1 it also prints the steps that lead to a violation.
# Usage: check.sh MODEL [FAULT], such as: check.sh wait FAULT_RELEASE_ONCE
set -euo pipefail

fail() { echo "FAILED: $*" >&2; exit 1; }
skip() { echo "skipped: $*"; exit 77; }

(($# == 1 || $# == 2)) || fail "usage: check.sh MODEL [FAULT]"
name=$(basename "$1" .pml) fault=${2:+FAULT_${2#FAULT_}}
here=$(cd "$(dirname "$0")" && pwd)
[[ -f $here/$name.pml ]] || fail "there is no $name.pml in $here"

defines=() search=() property=
if [[ -n $fault ]]; then
  property=$(awk -v fault="$fault" '$1 == "//" && $2 == fault { print $3 }' "$here/$name.pml")
  [[ -n $property ]] || fail "$name.pml does not list $fault"
  defines=("-D$fault")
  if [[ $property == no_hang ]]; then
    search=(-A) expected='invalid end state'
  else
    defines+=("-DONLY=$property") search=(-E) expected="assertion violated *\(+$property!="
  fi
fi

command -v spin >/dev/null || skip "spin is not installed"
compiler=$(command -v cc || command -v gcc || command -v clang) || skip "there is no C compiler"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$here/$name.pml" "$here"/*.inc "$work"
cd "$work"

run_spin() { spin "-P$compiler -E -x c" "${defines[@]}" "$@" "$name.pml"; }

run_spin -a >log 2>&1 || fail "Spin refuses $name.pml: $(<log)"
# Partial order reduction is unsound where a rendezvous is the escape of an `unless`.
# Optimising would cost more time than it saves.
"$compiler" -O0 -w -DSAFETY -DNOREDUCE -DNOFAIR -DMEMLIM=1000 -o pan pan.c
./pan -n -m10000 -w22 "${search[@]}" >log 2>&1 || fail "the verifier stopped: $(<log)"

violation=$(grep '^pan:1:' log || true)
if [[ -n $violation && -n ${CUEV_MODEL_TRACE:-} ]]; then run_spin -t -p -g; fi

if [[ -n $fault ]]; then
  [[ $violation =~ $expected ]] || fail "$fault does not violate $property in $name: $(<log)"
  echo "$name: $fault violates $property"
else
  grep -q 'errors: 0$' log || fail "$name has a violation: $(<log)"
  if grep -Eqi 'too small|not completed|MEMLIM|out of memory' log; then fail "the search is incomplete: $(<log)"; fi
  echo "$name: verified, $(awk '/states, stored/ { print $1 }' log) states"
fi
