# shellcheck shell=bash
# Sourced by every job: strict mode, the repository as the working folder, and a scratch folder.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
export PIP_DISABLE_PIP_VERSION_CHECK=1
trap 'rm -rf "$work"' EXIT

fail() { echo "$0: $*" >&2 && exit 1; }

# need PATH PACKAGE...: install the Debian packages unless the path is there
# Jobs may run side by side, and apt cannot, so they take turns.
need() {
    [[ -e $1 ]] || flock --close "${TMPDIR:-/tmp}/harness-ci-apt.lock" \
        sh -c 'apt-get update -qq && apt-get install -qq -y "$@" >/dev/null' sh "${@:2}"
}

# enter PYTHON: make a fresh environment in $work, and activate it
enter() {
    "$1" -m venv "$work/venv"
    # shellcheck source=/dev/null
    source "$work/venv/bin/activate"
}
