#!/usr/bin/env bash
# Installs the binary and its units under a root folder: install.sh BINARY ROOT
set -euo pipefail

here=$(dirname "$0")
units=$2/usr/lib/systemd/system

install -D -m 755 --strip "$1" "$2/usr/bin/kesbox"
install -D -m 644 -t "$units" "$here/kesbox.service"
for worker in kesbox-hsm kesbox-hsm-next; do
  install -m 644 "$here/kesbox-hsm.socket" "$units/$worker.socket"
  install -m 644 "$here/kesbox-hsm@.service" "$units/$worker@.service"
done
install -D -m 644 "$here/sysusers.conf" "$2/usr/lib/sysusers.d/kesbox.conf"
install -D -m 644 -t "$2/usr/share/kesbox" "$here/softhsm2.conf" "$here/network-hsm.conf"
