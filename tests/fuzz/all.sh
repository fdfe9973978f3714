#!/usr/bin/env bash
# Fuzzes every target, one on each core, and fails if any has a finding:
#   tests/fuzz/all.sh PROGRAM FOLDER [short | libFuzzer's options, such as -max_total_time=600]
set -euo pipefail
cd "$(dirname "$0")/../.."

export program=$1 folder=$2
shift 2
mkdir -p "$folder"

fuzz() {
  local log=$folder/$1.log
  if ! "$program" tests/fuzz/run.lua "$1" "$folder/$1" "${@:2}" &>"$log" ||
    compgen -G "$folder/$1/findings/*"; then
    tail -n 40 "$log" "$folder/$1"/findings/*.txt
    return 1
  fi
  echo "$1: $(grep '^Done' "$log")"
}
export -f fuzz

sed -n 's/^targets\.\([a-z]*\) = {$/\1/p' tests/fuzz/targets.lua |
  xargs -P "$(nproc)" -I {} bash -c 'fuzz "$@"' _ {} "$@"
