#!/usr/bin/env bash
# Prints the path of a cached Debian root, made if it is missing: bootstrap.sh SUITE PACKAGE...
# KESBOX_MIRROR is a Debian mirror's address or a sources.list file.
set -euo pipefail

if ((EUID != 0)); then
  echo "Error: building and testing system images needs root. Run this as root." >&2
  exit 1
fi

cache=$HOME/.cache/kesbox/image
mirror=${KESBOX_MIRROR:-}
recipe=$({
  echo "$* $mirror"
  [[ ! -f $mirror ]] || cat "$mirror"
} | sha256sum)
tree=$cache/$1-${recipe:0:12}

mkdir -p "$cache"
exec 9>"$tree.lock"
flock 9
if [[ ! -d $tree ]]; then
  "$(dirname "$0")/../scripts/apt-install.sh" mmdebstrap
  rm -rf --one-file-system "$tree.partial"
  mmdebstrap --mode=root --variant=apt --include="${*:2}" "$1" "$tree.partial" ${mirror:+"$mirror"}
  mv "$tree.partial" "$tree"
fi >&2 9>&-
echo "$tree"
