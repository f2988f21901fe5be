#!/usr/bin/env bash
# Packs a binary for the Debian release that built it, and prints the package's path:
# build-deb.sh BINARY OUTPUT_FOLDER [REVISION]
set -euo pipefail
umask 022

binary=$(realpath "$1")
output=$(realpath -m "$2")
here=$(dirname "$(realpath "$0")")
repository=$(dirname "$here")
"$repository/scripts/apt-install.sh" binutils dpkg-dev >&2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
share=$root/usr/share

"$repository/systemd/install.sh" "$binary" "$root"
install -D -m 644 "$here/config.yaml" "$root/etc/kesbox/config.yaml"
install -D -m 644 "$here/worker.env" "$root/etc/kesbox-hsm/worker.env"
install -D -m 644 "$here/tmpfiles.conf" "$root/usr/lib/tmpfiles.d/kesbox.conf"
install -D -m 644 -t "$root/usr/lib/systemd/system" "$repository/systemd/kesbox-kms-plugin.service"
install -D -m 644 -t "$share/kesbox" "$here/kms-plugin.yaml"
install -D -m 755 -t "$root/usr/lib/systemd/system-generators" "$here/kesbox-generator"
install -D -m 644 -t "$share/doc/kesbox" "$repository"/docs/*.md

# `init` needs a worker before the key server has ever run.
mkdir "$root/usr/lib/systemd/system/sockets.target.wants"
ln -s ../kesbox-hsm{,-next}.socket "$root/usr/lib/systemd/system/sockets.target.wants/"

mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
"$binary" manual "$share/man/man1"
gzip -9n "$share"/man/man1/*
"$binary" completions bash >"$share/bash-completion/completions/kesbox"
"$binary" completions zsh >"$share/zsh/vendor-completions/_kesbox"
"$binary" completions fish >"$share/fish/vendor_completions.d/kesbox.fish"

# dpkg-shlibdeps insists on a source package's control file.
mkdir "$work/debian"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/kesbox" 2>/dev/null)
version=$("$binary" --version | cut -d' ' -f2)-${3:-1}
architecture=$(dpkg --print-architecture)

install -D -m 755 -t "$root/DEBIAN" "$here"/debian/{postinst,prerm,postrm}
(cd "$root" && find etc -type f -printf '/%p\n' | sort) >"$root/DEBIAN/conffiles"
sed -e "s/@VERSION@/$version/" -e "s/@ARCHITECTURE@/$architecture/" \
  -e "s/@LIBRARIES@/${libraries#shlibs:Depends=}/" -e "s/@SIZE@/$(du -sk "$root" | cut -f1)/" \
  "$here/debian/control" >"$root/DEBIAN/control"

package=$output/kesbox_${version}_$architecture.deb
mkdir -p "$output"
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$package" >/dev/null
echo "$package"
