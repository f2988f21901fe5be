#!/usr/bin/env bash
# Installs the programs that `make test` needs. Does nothing when all are there.
set -euo pipefail
cd "$(dirname "$0")"

debian_packages=(
  ca-certificates
  curl
  dbus-daemon
  dbus-session-bus-common
  etcd-client
  libestr0
  libfastjson4
  liblognorm5
  libtpm2-pkcs11-1
  libtss2-tcti-swtpm0
  libtss2-tcti-tabrmd0
  mypy
  opensc
  openssh-client
  openssl
  python3
  python3-venv
  shellcheck
  softhsm2
  swtpm
)

# Installing these would start them. Before Debian 13, promtool is a part of prometheus.
services=(etcd-server prometheus '?exact-name(promtool)' rsyslog rsyslog-openssl tpm2-abrmd)

# tests/harness looks in its bin before PATH.
prefix=$HOME/.cache/kesbox/tools

../scripts/apt-install.sh "${debian_packages[@]}"

./unpack-debian.sh "$prefix/services" "${services[@]}"
mkdir -p "$prefix/bin"
ln -sft "$prefix/bin" "$prefix"/services/usr/{bin/{etcd,prometheus,promtool},sbin/{rsyslogd,tpm2-abrmd}}
ln -sfT "$prefix"/services/usr/lib/*-gnu/rsyslog "$prefix/rsyslog-modules"

[[ -x $prefix/bin/kesbox-a32eb5d ]] || ./build-first-release.sh "$prefix/bin/kesbox-a32eb5d"

# Debian's hvac is too old to send batches.
if [[ ! -d $(echo "$prefix"/hvac/lib/python*/site-packages/hvac) ]]; then
  /usr/bin/python3 -m venv "$prefix/hvac"
  "$prefix/hvac/bin/pip" install --quiet 'hvac>=2,<3'
fi
