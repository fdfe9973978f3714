#!/usr/bin/env bash
# Checks the CUDA back end on real GPUs, and writes one report.
#
#   scripts/gpu-check.sh [SECTION...]    in a built checkout, or in an unpacked bundle
#   scripts/gpu-check.sh bundle [FILE]   packs it all for a machine with no network and no Lua
#
# The sections are doctor, training, mechanisms, offload, families, nccl, sanitizer, bench and
# targets; by default, all. On an H100 the last writes a 15 GiB checkpoint to $TMPDIR. The report
# goes to $NPP_REPORT (gpu-report.txt).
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
    tests/{gpu,support} tests/fixtures/{adapters,families,models,parity} docs/own-family.md "$root"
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

check_mechanisms() { "${npplua[@]}" tests/gpu/training.lua mechanisms; }

check_offload() { "${npplua[@]}" tests/gpu/training.lua offload; }

check_families() { "${npplua[@]}" tests/gpu/training.lua families; }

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

# Graphs are made after the first and third steps, which the median leaves out.
job=(--shapes "$work" --devices cuda:0 --all-linear --length 2048 --batch 2 --accumulate 4 --steps 10)

# The peer runs in 16 bits, and in NF4 too where bitsandbytes is installed.
check_bench() {
  local bench=("${npplua[@]}" bench qwen3-0.6b "${job[@]}")
  local peer=(--peer "env LD_LIBRARY_PATH='${LD_LIBRARY_PATH:-}' HF_HUB_DISABLE_PROGRESS_BARS=1 python3 scripts/peer.py")
  if has_python 'bitsandbytes, peft'; then
    "${bench[@]}" --quantize nf4,float "${peer[@]}"
  elif has_python peft; then
    "${bench[@]}" --quantize nf4 && "${bench[@]}" --quantize float "${peer[@]}"
  else
    "${bench[@]}" --quantize nf4,float
  fi && echo "with no graphs:" && NPP_CUDA_GRAPHS=0 "${bench[@]}" --quantize nf4
}

# Prints the profile too, which says where a missed target's time goes.
target() {
  local rate
  "${npplua[@]}" bench "$1" "${job[@]}" --quantize nf4 --profile | tee "$work/figures" || return
  rate=$(awk '$1 == "npplua" && $3 == "nf4" { print $5; exit }' "$work/figures")
  echo "$1: $rate tokens/s, and the target is $2"
  ((rate >= $2))
}

check_targets() {
  [[ $("${npplua[@]}" -e 'io.write(require("npp.core").device("cuda:0").description)') == *H100* ]] ||
    return 77
  local missed=0
  target qwen3-0.6b 70000 || missed=1
  target qwen3-8b 14000 || missed=1
  return $missed
}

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
    77) status="skipped: this machine lacks its tool or its GPU" ;;
    *) status=FAILED failed=1 ;;
    esac
    summary+=("$section: $status ($((SECONDS - started)) s)")
  done
  printf '\n== summary\n'
  printf '%s\n' "${summary[@]}"
  return $failed
}

(($#)) || set -- doctor training mechanisms offload families nccl sanitizer bench targets
for section; do
  declare -F "check_$section" >/dev/null || { echo "there is no section '$section'" >&2 && exit 2; }
done
run_sections "$@" 2>&1 | tee "$report"
