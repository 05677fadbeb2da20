#!/usr/bin/env bash
# Installs what is in dist/ into a new, minimal Debian that has no compiler, and checks it there.
# Usage: old_system.sh wheel SUITE PYTHON_VERSION...   or   old_system.sh deb SUITE
# It needs root, debootstrap and the network, and for wheels micromamba, mamba or conda.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
what=$1 suite=$2
shift 2
# shellcheck source=scripts/conda.sh
source "$project/scripts/conda.sh"
root=$(mktemp -d /tmp/cuev-tmp-XXXXXX)
trap 'rm -rf --one-file-system "$root"' EXIT

# Its mounts and its processes end with it.
inside() {
  unshare --pid --fork --mount --mount-proc="$root/proc" \
    chroot "$root" env -i PATH=/python/bin:/usr/sbin:/usr/bin:/sbin:/bin bash -euc "$1"
}

chmod 755 "$root"
debootstrap --variant=minbase "$suite" "$root" >/dev/null
cp -r "$project/dist" "$project/tests/install/installed.py" "$root"
inside 'ldd --version | sed 1q; if command -v cc c++ gcc g++ clang; then exit 1; fi'

if [[ $what == deb ]]; then
  inside 'dpkg --install /dist/cuev_*.deb
    ldconfig -p | grep libcuev.so
    grep -Fx "ExecStart=\"/usr/bin/cuevd\"" /usr/share/systemd/user/cuevd.service
    mkdir /data && echo hello >/data/file
    cuevctl run -- cuev-ipc-demo /data --device host | grep -x "363a3020  6  file"
    dpkg --purge cuev
    [[ ! -e /usr/bin/cuevd ]]'
  echo "The Debian package works on $suite."
fi

for version in "$@"; do
  conda_install "$root/python" "python=$version" pip
  inside 'python -m pip install --quiet --no-index --find-links /dist --root-user-action ignore cuev && python /installed.py'
  echo "The wheel works with Python $version on $suite."
done
