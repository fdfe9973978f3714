#!/usr/bin/env bash
# Checks the CUDA back end on real GPUs, and writes one report.
#
#   scripts/gpu-check.sh [SECTION...]    in a built checkout, or in an unpacked bundle
#   scripts/gpu-check.sh bundle [FILE]   packs it all for a machine with no network and no Lua
#
# The sections are doctor, training, nccl, sanitizer, bench and bench-8b; by default, all but the
# last, which writes a 15 GiB checkpoint to $TMPDIR. The report goes to $NPP_REPORT (gpu-report.txt).
set -euo pipefail
report=$(realpath -m "${NPP_REPORT:-gpu-report.txt}")
archive=$(realpath -m "${2:-npplua-gpu-check.tar.gz}")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The other machine supplies the C and C++ runtimes, cuBLASLt and NCCL.
if [[ ${1:-} == bundle ]]; then
  root=$work/npplua-gpu-check
  mkdir -p "$root/lib"
  cp -rL --parents build/npplua build/libnpp_cuda.so scripts/gpu-check.sh scripts/peer.py \
    tests/{gpu,support} tests/fixtures/{adapters,models,parity} "$root"
  ldd build/npplua build/libnpp_cuda.so | awk '$3 ~ /^\// { print $3 }' | sort -u |
    grep -vE '/lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cublasLt)\.so' | xargs cp -Lt "$root/lib"
  tar -czf "$archive" -C "$work" npplua-gpu-check
  du -h "$archive"
  exit
fi

# Without a toolkit, the libraries that PyTorch's wheels carry will do.
wheels=$(python3 -c 'import glob, nvidia
print(":".join(d for p in nvidia.__path__ for d in glob.glob(p + "/*/lib")))' 2>/dev/null || true)
libraries=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}:${CUDA_HOME:-/usr/local/cuda}/lib64${wheels:+:$wheels}
npplua=(env "LD_LIBRARY_PATH=$libraries" build/npplua)
has_python() { python3 -c "import $1" 2>/dev/null; }

check_doctor() { "${npplua[@]}" doctor; }

check_training() { "${npplua[@]}" tests/gpu/training.lua; }

# Each link is copied through, a GPU's link to itself too. Any that fell back fails this.
check_nccl() {
  NPP_TRANSPORT=nccl "${npplua[@]}" doctor --quick | tee "$work/links" &&
    (($(grep -c '^cuda.* cuda.* nccl ' "$work/links") == gpus * gpus)) &&
    NPP_TRANSPORT=nccl "${npplua[@]}" tests/gpu/training.lua stages
}

check_sanitizer() {
  command -v compute-sanitizer >/dev/null || return 77
  local watch=(compute-sanitizer --error-exitcode 1 --target-processes all)
  "${watch[@]}" --tool memcheck "${npplua[@]}" doctor cuda:0 &&
    "${watch[@]}" --tool memcheck "${npplua[@]}" tests/gpu/training.lua quick &&
    "${watch[@]}" --tool racecheck "${npplua[@]}" tests/gpu/training.lua quick
}

# The peer runs in 16 bits, and in NF4 too where bitsandbytes is installed.
benchmark() {
  local job=("${npplua[@]}" bench "$1" --shapes "$work" --all-linear --length 2048 --batch 2 --accumulate 4)
  local peer=(--peer "env LD_LIBRARY_PATH='${LD_LIBRARY_PATH:-}' HF_HUB_DISABLE_PROGRESS_BARS=1 python3 scripts/peer.py")
  if has_python 'bitsandbytes, peft'; then
    "${job[@]}" --quantize nf4,float "${peer[@]}"
  elif has_python peft; then
    "${job[@]}" --quantize nf4 && "${job[@]}" --quantize float "${peer[@]}"
  else
    "${job[@]}" --quantize nf4,float
  fi
}
check_bench() { benchmark qwen3-0.6b; }
check_bench-8b() { benchmark qwen3-8b; }

run_sections() {
  gpus=$("${npplua[@]}" -e 'io.write((require("npp.core").device_count "cuda"))')
  if ((gpus == 0)); then
    "${npplua[@]}" doctor
    echo "FAILED: there is no GPU to check"
    return 1
  fi
  local summary=() failed=0 section status started
  for section; do
    printf '\n== %s\n' "$section"
    status=0 started=$SECONDS
    "check_$section" || status=$?
    case $status in
    0) status=passed ;;
    77) status="skipped: its tool is not installed" ;;
    *) status=FAILED failed=1 ;;
    esac
    summary+=("$section: $status ($((SECONDS - started)) s)")
  done
  printf '\n== summary\n'
  printf '%s\n' "${summary[@]}"
  return $failed
}

(($#)) || set -- doctor training nccl sanitizer bench
for section; do
  declare -F "check_$section" >/dev/null || { echo "there is no section '$section'" >&2 && exit 2; }
done
run_sections "$@" 2>&1 | tee "$report"
