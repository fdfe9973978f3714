#!/usr/bin/env bash
# Proves the README's commands, the .deb and the rock in new Debian 12 roots that have no CUDA. It
# needs root and the network, and takes about 10 minutes on two cores:
#   tests/install/bare_root.sh FOLDER [quickstart] [deb] [rock] [test]
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=$(realpath -m "$1")
shift
(($#)) || set -- quickstart deb rock test
scripts/packages.sh debootstrap
if [[ ! -d $folder/bare ]]; then
  mkdir -p "$folder"
  debootstrap --variant=minbase --include=ca-certificates bookworm "$folder/bare" ${DEBIAN_MIRROR:-}
  # This machine's way to the network.
  cp -L --parents /etc/{hosts,resolv.conf} /etc/ssl/certs/ca-certificates.crt "$folder/bare"
  cp -rL --parents /usr/local/share/ca-certificates /etc/apt/apt.conf.d "$folder/bare"
fi

# inside ROOT COMMAND. The mounts are private, and end with it.
inside() {
  [[ -d $folder/$1 ]] || cp -a "$folder/bare" "$folder/$1"
  unshare --mount bash -ec 'for name in proc sys dev; do mount --rbind "/$name" "$0/$name"; done
    PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root exec chroot "$0" bash -ec "$1"' "$folder/$1" "$2"
}

inside builder true
if [[ -d $folder/builder/npplua ]]; then
  git -C "$folder/builder/npplua" pull -q
else
  git clone -q "file://$PWD" "$folder/builder/npplua"
fi
inside builder 'cd /npplua && scripts/build.sh && build/npplua tests/install/model.lua /tmp/model$$ &&
  rm -rf /model && mv /tmp/model$$ /model'

for part; do
  echo "== $part"
  case $part in
  quickstart | test) inside builder "cd /npplua && scripts/$part.sh" ;;
  rock)
    inside builder 'cd /npplua && scripts/packages.sh luarocks lua5.4 && luarocks --lua-version 5.4 make
      cd "$(mktemp -d)" && lua5.4 /npplua/tests/install/job.lua /model out'
    ;;
  deb)
    inside builder 'cd /npplua && cmake --build build && cd build && cpack -G DEB'
    rm -rf "$folder/user"
    inside user true
    cp -r "$folder"/builder/{model,npplua/build/*.deb,npplua/tests/install/job.lua} "$folder/user"
    inside user 'apt-get update -q && apt-get install -qy /*.deb && npplua job.lua model out'
    ;;
  *) echo "no such part: $part" >&2 && exit 2 ;;
  esac
done
