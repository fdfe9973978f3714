#!/usr/bin/env bash
# Cross-builds for aarch64 into build-arm/, and runs specs under qemu-user: once with oneDNN's
# products and once with our tiles. For Debian on x86; opt-in, because emulation is slow.
#
#   tests/arm.sh [busted's options] [specs]     NPP_CPU_GEMM=tiles or onednn runs that half only
#
# The arm64 libraries are unpacked into build-arm/sysroot. None is installed on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$PWD/build-arm
sysroot=$build/sysroot
libraries=$sysroot/usr/lib/aarch64-linux-gnu
(($#)) || set -- tests/spec/{ops,quantization,tokenizer,parity,trainer_parity,llm_int8}_spec.lua

scripts/packages.sh cmake gcc-aarch64-linux-gnu lua-argparse ninja-build pkg-config qemu-user

# The build's libraries, but for MPI; and busted, which has modules in C.
mapfile -t packages < <(grep -oE '\b(lib[a-z0-9.-]+|zlib1g)-dev\b' scripts/build.sh | grep -v mpi)
packages+=(libc6-dev lua-busted lua-socket)

make_sysroot() {
  local apt=$build/apt
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$apt" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt"
    -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$apt" "$sysroot"
  mkdir -p "$apt"/{lists,archives}/partial "$sysroot"
  touch "$apt/status"
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --no-install-recommends "${packages[@]}"
  for package in "$apt"/archives/{lib,lua,zlib}*.deb "$apt"/archives/*-dev_*.deb; do
    dpkg-deb --extract "$package" "$sysroot"
  done
  find "$sysroot" -type l -lname '/*' | while read -r link; do
    ln -sfn "$sysroot$(readlink "$link")" "$link"
  done
  [[ -e $sysroot/lib ]] || ln -s usr/lib "$sysroot/lib"
  rm -rf "$apt"
  echo "${packages[*]}" >"$sysroot/packages"
}
[[ -f $sysroot/packages && $(<"$sysroot/packages") == "${packages[*]}" ]] || make_sysroot

export PKG_CONFIG_SYSROOT_DIR=$sysroot
export PKG_CONFIG_LIBDIR=$libraries/pkgconfig:$sysroot/usr/share/pkgconfig
[[ -f $build/build.ninja ]] || cmake -G Ninja -B "$build" -DNPP_CUDA=OFF -DNPP_MPI=OFF \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$sysroot" \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
cmake --build "$build" --target npplua

# The specs start child processes by the program's own name, so that name is this script's.
cat >"$build/emulated" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -cpu ${QEMU_CPU:-neoverse-n1} -L '$sysroot' -0 "\$0" '$build/npplua' "\$@"
SCRIPT
chmod +x "$build/emulated"

status=0
for products in ${NPP_CPU_GEMM:-onednn tiles}; do
  echo "== aarch64, NPP_CPU_GEMM=$products"
  NPP_CPU_GEMM=$products "$build/emulated" tests/run.lua "$@" || status=1
done
exit $status
