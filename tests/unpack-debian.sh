#!/usr/bin/env bash
# Unpacks Debian packages into a new folder, which starts none of their services:
# unpack-debian.sh FOLDER PACKAGE...
set -euo pipefail

folder=$(realpath -m "$1")
shift
[[ ! -d $folder ]] || exit 0

echo "Unpacking from Debian into $folder"
mkdir -p "$(dirname "$folder")"
work=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
# With lists of its own, apt needs no root.
mkdir -p lists/partial
apt=(apt-get -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" download "$@"
for package in *.deb; do
  dpkg --extract "$package" root
done
mv root "$folder"
