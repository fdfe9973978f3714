#!/usr/bin/env bash
# Runs two ranks on two hosts that it makes: network namespaces joined by one cable, npp0 to npp1.
# It must be started in namespaces of its own, which end with it:
#   unshare -r --net --uts --pid --fork --kill-child --mount-proc two_hosts.sh FOLDER COMMAND...
# Rank N's output goes to FOLDER/N.log and its status to FOLDER/N.status, as the cable may be cut.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
folder=$1
shift
[[ $$ == 1 ]] || { echo "two_hosts.sh needs namespaces of its own" >&2 && exit 2; }

unshare --net --uts sh -c "hostname second && touch '$folder/made' && exec sleep 1000" &
second=$!
until [[ -e $folder/made ]]; do sleep 0.02; done
there=(nsenter --target "$second" --net --uts)
hostname first
ip link add npp0 type veth peer name npp1 netns "$second"
ip address add 192.0.2.1/24 dev npp0
ip link set npp0 up && ip link set lo up
"${there[@]}" sh -c 'ip address add 192.0.2.2/24 dev npp1 && ip link set npp1 up && ip link set lo up'

# Takes the place of ssh.
printf '#!/bin/sh\nshift\nexec %s sh -c "$*"\n' "${there[*]}" >"$folder/agent"
chmod +x "$folder/agent"

# shellcheck disable=SC2016
rank='"$@" >"$0/$OMPI_COMM_WORLD_RANK.log" 2>&1; echo $? >"$0/$OMPI_COMM_WORLD_RANK.status"'
TMPDIR=$folder mpirun --host 192.0.2.1,192.0.2.2 --mca plm_rsh_agent "$folder/agent" \
  --mca btl self,tcp --mca rtc ^hwloc \
  sh -c "$rank" "$folder" "$@" </dev/null &
launcher=$!
until [[ -s $folder/0.status && -s $folder/1.status ]] || ! kill -0 "$launcher" 2>/dev/null; do
  sleep 0.05
done
