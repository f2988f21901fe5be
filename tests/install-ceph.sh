#!/usr/bin/env bash
# Unpacks Debian's Ceph for the tests. Installing it would start services and bring in LVM.
set -euo pipefail

# The programs, and the libraries that they load beyond those that curl and Python bring.
packages=(
  ceph-base ceph-common ceph-mon ceph-osd radosgw
  librados2 libradosstriper1 librbd1 librgw2 python3-ceph-argparse python3-rados
  libaio1 libboost-context1.74.0 libboost-filesystem1.74.0 libboost-iostreams1.74.0
  libboost-program-options1.74.0 libboost-thread1.74.0 libdaxctl1 libfmt9 libfuse2
  libgoogle-perftools4 libibverbs1 libicu72 libkeyutils1 libkmod2 libleveldb1d liblua5.3-0 libndctl6
  libnl-3-200 libnl-route-3-200 liboath0 libpmem1 librabbitmq4 librdmacm1 libsnappy1v5
  libtcmalloc-minimal4 libunwind8
)

"$(dirname "$0")/../scripts/apt-install.sh" libcurl3-gnutls
"$(dirname "$0")/unpack-debian.sh" "$HOME/.cache/kesbox/tools/ceph" "${packages[@]}"
