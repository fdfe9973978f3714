#!/usr/bin/env bash
# Installs what the build needs, and builds build/npplua; with an NVIDIA driver and nvcc, the CUDA
# plug-in too.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/packages.sh build-essential ca-certificates cmake ninja-build pkg-config \
  libcurl4-openssl-dev libdnnl-dev libedit-dev libhwloc-dev libjansson-dev liblua5.4-dev \
  libonig-dev libopenmpi-dev libssl-dev libutf8proc-dev libzip-dev lua-argparse \
  libcsv-dev zlib1g-dev libexif-dev libfreetype-dev libjpeg-dev libkissfft-dev libpng-dev \
  libmpg123-dev libsndfile1-dev libsoxr-dev

[[ -f build/CMakeCache.txt ]] || cmake -G Ninja -B build
if nvidia-smi -L &>/dev/null; then
  cmake --build build
else
  cmake --build build --target npplua
fi
