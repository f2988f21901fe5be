#!/usr/bin/env bash
# Prints the path of the tools tree: a Debian 13 root, so that the host needs no recent systemd.
set -euo pipefail

building=(
  apt-utils ca-certificates cpio cryptsetup-bin debian-archive-keyring dosfstools e2fsprogs
  erofs-utils fdisk kmod mkosi mtools openssl python3-cryptography python3-pefile sbsigntool systemd
  systemd-boot systemd-boot-efi systemd-cryptsetup systemd-repart systemd-ukify tpm2-tools udev
  xz-utils zstd
)
testing=(
  ovmf p11-kit python3-virt-firmware qemu-system-x86 socat softhsm2 swtpm swtpm-tools
  systemd-container
)
exec "$(dirname "$0")/bootstrap.sh" trixie "${building[@]}" "${testing[@]}"
