#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing.
set -euo pipefail

missing=()
for package in "$@"; do
  # Debian 13 added t64 to the names of many libraries.
  states=$(dpkg-query -W -f ' ${db:Status-Status}' "$package" "${package}t64" 2>/dev/null || true)
  [[ $states == *' installed'* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing from Debian: ${missing[*]}"
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -q
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qy --no-install-recommends "${missing[@]}"
