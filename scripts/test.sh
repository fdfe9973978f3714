#!/usr/bin/env bash
# Sets up, builds, and runs the specs, which need no network, GPU or Python. Arguments are spec files.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/packages.sh bsdutils fortunes fortunes-min lua-busted lua-socket \
  fonts-dejavu-core hostname iproute2 openmpi-bin
scripts/build.sh
cmake --build build --target npplua-faults
exec tests/all.sh build/npplua "$@"
