#!/usr/bin/env bash
# Installs the programs that the tests and the benchmark run against. Does nothing when all are there.
set -euo pipefail

debian_packages=(
  curl
  dbus-daemon
  dbus-session-bus-common
  etcd-client
  etcd-server
  libcurl3-gnutls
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
  prometheus
  python3
  python3-venv
  shellcheck
  softhsm2
  swtpm
  tpm2-abrmd
)

# PROGRAM=PACKAGE. Debian has no MinIO or Vault, and its p11-kit and NSS are too old.
conda_programs=(
  cargo-deny=cargo-deny
  certutil=nss
  mc=minio-client
  minio=minio-server
  p11-kit=p11-kit
  ruff=ruff
  sops=go-sops
  tofu=opentofu
  vault=vault
  weed=seaweedfs
)

# tests/harness looks here before PATH.
prefix=$HOME/.cache/kesbox/tools

install_conda_programs() {
  local missing=() action=create entry
  for entry in "${conda_programs[@]}"; do
    [[ -x $prefix/bin/${entry%=*} ]] || missing+=("${entry#*=}")
  done
  ((${#missing[@]})) || return 0

  if ! command -v micromamba >/dev/null; then
    cat >&2 <<END
Error: the tests need ${missing[*]} from conda-forge, and micromamba is not on PATH.
It is a single program: take bin/micromamba from conda-forge's "micromamba" package, or follow
"Micromamba Installation" in the Mamba manual. Then run this script again.
END
    exit 1
  fi
  echo "Installing from conda-forge into $prefix: ${missing[*]}"
  [[ ! -d $prefix/conda-meta ]] || action=install
  micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${missing[@]}"
}

"$(dirname "$0")/../scripts/apt-install.sh" "${debian_packages[@]}"
install_conda_programs
"$(dirname "$0")/install-ceph.sh"
[[ -x $prefix/bin/kesbox-a32eb5d ]] || "$(dirname "$0")/build-first-release.sh" "$prefix/bin/kesbox-a32eb5d"
# Debian's hvac is too old to send batches.
if [[ ! -d $(echo "$prefix"/hvac/lib/python*/site-packages/hvac) ]]; then
  /usr/bin/python3 -m venv "$prefix/hvac"
  "$prefix/hvac/bin/pip" install --quiet 'hvac>=2,<3'
fi

if [[ ! -x $prefix/bin/kube-apiserver ]]; then
  micromamba create --yes --quiet --prefix "$prefix-kubernetes" --override-channels --channel conda-forge kubernetes-server
  ln -sf "$prefix-kubernetes/bin/kube-apiserver" "$prefix/bin/"
fi

# Unpacked only, since installing Debian's rsyslog would start it as the system's logger.
if [[ ! -x $prefix/bin/rsyslogd ]]; then
  mkdir -p "$prefix/rsyslog/lists/partial"
  (
    cd "$prefix/rsyslog"
    own_lists=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
    apt-get "${own_lists[@]}" update
    apt-get "${own_lists[@]}" download rsyslog rsyslog-openssl
    for package in ./*.deb; do dpkg-deb --extract "$package" .; done
    rm -r lists ./*.deb
    ln -sfn usr/lib/*/rsyslog modules
  )
  ln -sf "$prefix/rsyslog/usr/sbin/rsyslogd" "$prefix/bin/"
fi

# In a prefix of its own, because it needs an older Python than the others may bring.
if [[ ! -x $prefix/bin/moto_server ]]; then
  micromamba create --yes --quiet --prefix "$prefix-moto" --override-channels --channel conda-forge moto flask flask-cors
  ln -sf "$prefix-moto/bin/moto_server" "$prefix/bin/"
fi
