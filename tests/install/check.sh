#!/usr/bin/env bash
# Installs a finished build in each way, away from the checkout, and uses it there as a user would:
#   tests/install/check.sh BUILD_FOLDER
set -euo pipefail
cd "$(dirname "$0")/../.."

scripts/packages.sh dpkg-dev file lua5.4 lua-filesystem man-db zsh
build=$(realpath "$1") source=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'echo "failed at line $LINENO: $BASH_COMMAND" >&2' ERR
"$build/npplua" tests/install/model.lua "$work/model"
cp tests/install/job.lua "$work/train.lua"
cd "$work"

# Succeeds if a command does, and prints something that matches.
prints() {
  local output
  output=$("${@:2}" 2>&1) && grep -qE -- "$1" <<<"$output" || { echo "$output" && return 1; }
}

echo "cmake --install"
cmake --install "$build" --prefix "$work/installed" >/dev/null
prints trained installed/bin/npplua train.lua model out-installed

echo "the .deb"
cpack --config "$build/CPackConfig.cmake" -B packages >/dev/null
prints 'libdnnl.*liblua5\.4' dpkg-deb --field packages/*.deb Depends
dpkg-deb --extract packages/*.deb deb
prints trained deb/usr/bin/npplua train.lua model out-deb

echo "the tarball, moved"
tar -xzf packages/*.tar.gz
prefix="$work/a new place"
mv npplua-*-linux-* "$prefix"
rm -rf installed deb packages
export PATH=$prefix/bin:$PATH
prints trained npplua train.lua model out-tarball
prints '^2$' mpirun --allow-run-as-root --oversubscribe -n 2 npplua -e 'print(require("npp").world_size)'

echo "Lua's own interpreter, and others' C modules"
prints trained env LUA_CPATH="$prefix/lib/lua/5.4/?.so" lua5.4 train.lua model out-lua
prints directory npplua -e 'print(require("lfs").attributes(".", "mode"))'

echo "embedded, with CMake and with pkg-config"
cmake -G Ninja -S "$prefix/share/npplua/embed" -B embed -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build embed >/dev/null
prints 'took 20 steps' embed/embed model model/text.txt out-embedded
ln -s "$prefix" prefix
read -ra flags < <(PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig pkg-config --cflags --libs npp)
cc -std=c11 -Wall -Wextra -Werror "$source/tests/install/states.c" "${flags[@]}" -o states
LD_LIBRARY_PATH=$prefix/lib ./states

echo "the manual page and completion"
page=$(MANWIDTH=200 man --warnings -l "$prefix/share/man/man1/npplua.1" 2>&1)
[[ $page != *warning:* ]]
# shellcheck source=/dev/null
source "$prefix/share/bash-completion/completions/npplua"
complete_words() {
  COMP_WORDS=(npplua "$@") COMP_CWORD=$#
  _npplua npplua || true
  echo "${COMPREPLY[*]}"
}
for command in $(npplua --help | sed -n 's/^  \([a-z]\+\)  .*/\1/p'); do
  grep -qE "^ +$command " <<<"$page"
  grep -qw "$command" "$prefix/share/zsh/vendor-completions/_npplua"
  prints "^$command$" complete_words "${command:0:4}"
done
prints '^--quantize$' complete_words plan --qua
prints '^train.lua$' complete_words tra
zsh -n "$prefix/share/zsh/vendor-completions/_npplua"
