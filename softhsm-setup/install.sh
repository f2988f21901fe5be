#!/usr/bin/env bash
# Installs SoftHSM2 if it is missing.
set -euo pipefail

command -v softhsm2-util >/dev/null && exit 0

if ! command -v apt-get >/dev/null; then
  echo "Error: SoftHSM2 is missing. Install your system's softhsm package, then run this again." >&2
  exit 1
fi
exec "$(dirname "$0")/../scripts/apt-install.sh" softhsm2
