#!/usr/bin/env bash
# Sets up, builds, and runs the specs, which need no network, GPU or Python. Arguments go to busted.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/packages.sh bsdutils fortunes fortunes-min lua-busted lua-socket \
  hostname iproute2 openmpi-bin
scripts/build.sh
NPP_CUDA_PLUGIN='' exec build/npplua tests/run.lua --output tests/support/summary.lua "$@"
