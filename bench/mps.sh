#!/usr/bin/env bash
# The rows in which two or more processes use one GPU: first while it switches between them, and then under MPS.
set -euo pipefail

rows() {
  "$@" cuev-bench --benchmark_filter='^trip/(idle|upload|kernel)/'
  "$@" python3 -m queue_speed --only '^(.*-gpu|actors)/'
  "$@" python3 -m training_speed --only 'gpu-uint8|in 4 workers'
}

echo "== Without MPS"
rows cuevctl run --
echo "== With MPS"
rows cuevctl run --mps --
