#!/usr/bin/env bash
# Packs a binary as an OCI archive, with the libraries of the Debian release that built it, and
# prints the archive's path. It needs no daemon and no root: build-container.sh BINARY OUTPUT_FOLDER
#
# KESBOX_VENDOR    a folder laid over the image's root, such as one with opt/vendor/libvendor.so
# KESBOX_PACKAGES  more Debian packages to copy in, without their dependencies, such as "libssl3"
set -euo pipefail
umask 022

binary=$(realpath -e "$1")
output=$(realpath -m "$2")
vendor=${KESBOX_VENDOR:+$(realpath -e "$KESBOX_VENDOR")}
# Most vendors' libraries are written in C++.
read -ra packages <<<"libc6 libgcc-s1 libstdc++6 ${KESBOX_PACKAGES:-}"
"$(dirname "$0")/../scripts/apt-install.sh" binutils ca-certificates umoci "${packages[@]}" >&2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
mkdir -p "$root"/{etc/ssl/certs,tmp,usr/{bin,lib,lib64},var/lib/dpkg/status.d}
ln -s usr/{bin,lib,lib64} "$root"

# Copies the files that standard input lists from a folder, keeping the links above.
copy_from() {
  tar -C "$1" --create --no-recursion --verbatim-files-from --files-from - |
    tar -C "$root" --extract --keep-directory-symlink --no-same-owner
}

for package in "${packages[@]}"; do
  package=$(dpkg-query -W -f '${Package}:${Architecture}\n' "$package" | grep -E ":($(dpkg --print-architecture)|all)$")
  dpkg -L "$package" | while read -r path; do
    [[ $path != /usr/share/@(doc|man|lintian)/* || $path == */copyright ]] || continue
    [[ ! -f $path ]] || echo ".$path"
  done | copy_from /
  # Scanners of images look here for what a root without dpkg holds.
  dpkg-query --status "$package" >"$root/var/lib/dpkg/status.d/${package%:*}"
done
# Not this machine's bundle, which may hold authorities of its own.
cat /usr/share/ca-certificates/mozilla/*.crt >"$root/etc/ssl/certs/ca-certificates.crt"
echo 'kesbox:x:65532:65532::/tmp:/nonexistent' >"$root/etc/passwd"
echo 'kesbox:x:65532:' >"$root/etc/group"
cp -L /etc/os-release "$root/etc/"
install --strip "$binary" "$root/usr/bin/kesbox"
[[ -z $vendor ]] || (cd "$vendor" && find . -mindepth 1 ! -type d) | copy_from "$vendor"

time=${SOURCE_DATE_EPOCH:-0}
tar -C "$root" --create --file "$work/layer.tar" --sort=name --mtime="@$time" \
  --numeric-owner --owner=0 --group=0 --mode=a+rX,go-w,a-s .

version=$("$binary" --version | cut -d' ' -f2)
created=$(date -u -d "@$time" +%FT%TZ)
image=(--image "$work/image:$version")
umoci init --layout "$work/image"
umoci new "${image[@]}"
umoci raw add-layer "${image[@]}" --history.created "$created" "$work/layer.tar"
umoci config "${image[@]}" --no-history --created "$created" \
  --config.user 65532:65532 --config.entrypoint /usr/bin/kesbox --config.env PATH=/usr/bin \
  --config.exposedports 7373/tcp --config.label "org.opencontainers.image.version=$version"
umoci gc --layout "$work/image"

archive=$output/kesbox_${version}_$(dpkg --print-architecture).oci.tar
mkdir -p "$output"
tar -C "$work/image" --create --file "$archive" --sort=name --mtime="@$time" \
  --numeric-owner --owner=0 --group=0 --mode=a+rX blobs index.json oci-layout
echo "$archive"
