# shellcheck shell=bash disable=SC2034
# Sourced by the scripts in this directory.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=$(dirname "$here")
export GOVERNOR_VM_CACHE=${GOVERNOR_VM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/governor-vm}
export GOVERNOR_VM_STATE=${GOVERNOR_VM_STATE:-$GOVERNOR_VM_CACHE/state}
export GOVERNOR_VM_SUITE=${GOVERNOR_VM_SUITE:-bookworm}
PATH=$PATH:/usr/sbin:/sbin # mke2fs and libvirtd, which need no root here

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

need() {
    local program
    for program; do
        command -v "$program" >/dev/null || die "$program is missing; run $here/install-packages"
    done
}

# A short digest of standard input, to tell whether a cached file is still current.
digest() {
    sha256sum | cut -c1-12
}
