#!/usr/bin/env bash
# Builds the appliance: build.sh BINARY OUTPUT_FOLDER.
#
#   KESBOX_IMAGE_VERSION  A whole number, by default that of commits. Appliances take only a higher one.
#   KESBOX_IMAGE_KEYS     The folder of image.key and image.crt, which the first build makes.
#   KESBOX_VENDOR         A folder to copy over the root, with an HSM's library, units or firmware.
#                         Put programs under opt/, as /usr/bin keeps only those in common/programs.txt.
#                         There is no shell to run a script.
#   KESBOX_MIRROR         A Debian mirror with non-free-firmware, or a sources.list file.
#   KESBOX_BINARY         For `make image`: the kesbox to put in, instead of a release build.
#   SOURCE_DATE_EPOCH     The files' dates, by default the last commit's.
#
# The same binary, vendor files, version, date and Debian packages give the same root hash. Debian's
# archive moves on, so to repeat a build later, point KESBOX_MIRROR at a snapshot.
# Tools and packages are cached in ~/.cache/kesbox/image, which can be deleted.
set -euo pipefail
umask 022

binary=$(realpath "$1")
output=$(realpath -m "$2")
here=$(dirname "$(realpath "$0")")
repository=$(dirname "$here")

version=${KESBOX_IMAGE_VERSION:-$(git -C "$here" rev-list --count HEAD)}
keys=$(realpath -m "${KESBOX_IMAGE_KEYS:-$HOME/.config/kesbox/image-keys}")
vendor=${KESBOX_VENDOR:+$(realpath -e "$KESBOX_VENDOR")}
epoch=${SOURCE_DATE_EPOCH:-$(git -C "$here" log -1 --format=%ct)}
if [[ ! $version =~ ^[1-9][0-9]{0,14}$ ]]; then
  echo "Error: KESBOX_IMAGE_VERSION is '$version'. Give a whole number, above that of the last release." >&2
  exit 1
fi

tools=$("$here/tools.sh")
"$repository/scripts/apt-install.sh" binutils openssl python3
cache=$(dirname "$tools")
exec 9>"$cache/build.lock"
flock 9
work=$(mktemp -d "$cache/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT

make_signing_key() {
  [[ ! -e $keys/image.key && ! -e $keys/image.crt ]] || return 0
  echo "Making a Secure Boot key in $keys. Keep it: appliances boot only updates that it signs."
  install -d -m 700 "$keys"
  openssl req -new -x509 -newkey rsa:2048 -noenc -days 7300 -subj "/CN=kesbox image signing" \
    -keyout "$keys/image.key" -out "$keys/image.crt" 2>/dev/null
}

# Copies a tree with modes that do not depend on the umask of the checkout.
overlay() {
  mkdir -p "$2"
  cp -RP --remove-destination "$1/." "$2"
  chmod -R u=rwX,go=rX "$2"
}

stage_files() {
  overlay "$here/common/files" "$work/initrd"
  overlay "$here/initrd/files" "$work/initrd"
  overlay "$here/common/files" "$work/system"
  "$repository/systemd/install.sh" "$binary" "$work/system"
  overlay "$here/system/files" "$work/system"
  local unit
  for unit in kesbox-gateway kesbox-task-; do
    sed -n -e '1i[Service]' -e '/^# Sandbox/,/^$/p' "$repository/systemd/kesbox.service" |
      install -D -m 644 /dev/stdin "$work/system/usr/lib/systemd/system/$unit.service.d/sandbox.conf"
  done
  [[ -z $vendor ]] || overlay "$vendor" "$work/system"

  # The tools tree's mirrors, under the name that replaces mkosi's own list.
  mkdir -p "$work/sandbox/etc/apt/sources.list.d"
  awk '$1 == "deb" {
    is_snapshot = /check-valid-until=no/
    sub(/\[.*\]/, "")
    print "Types: deb\nURIs: " $2 "\nSuites: " $3 "\nComponents: main non-free-firmware"
    if (is_snapshot) print "Check-Valid-Until: no"
    print "Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg\n"
  }' "$tools/etc/apt/sources.list" >"$work/sandbox/etc/apt/sources.list.d/mkosi.sources"

  mkdir "$work/python"
  ln -s "$tools/usr/lib/python3/dist-packages/mkosi" "$work/python/"
}

# Installed packages are kept for the day, so that no build misses a security update for longer.
run_mkosi() {
  local part=$1 installed
  shift
  installed=$cache/installed/$(date -u +%F)/$(basename "$tools")/$part
  mkdir -p "$installed"
  find "$cache/installed" -mindepth 1 -maxdepth 1 ! -name "$(date -u +%F)" -exec rm -rf {} +
  PYTHONPATH=$work/python PYTHONDONTWRITEBYTECODE=1 python3 -m mkosi -C "$here/$part" --force \
    --tools-tree="$tools" --sandbox-tree="$work/sandbox" --workspace-directory="$work" \
    --cache-directory="$installed" --package-cache-dir="$cache/packages" \
    --build-sources="$here/common" --extra-tree="$work/$part" --output-directory="$work/out" \
    --source-date-epoch="$epoch" "$@" build 9>&-
}

collect() {
  local name=kesbox_$version part
  rm -rf "${output:?}/$name"
  mkdir -p "$output/$name/update"
  cd "$work/out"
  for part in "$name".{root,verity}.*.raw; do
    gzip --fast --no-name <"$part" >"$output/$name/update/$part.gz"
  done
  mv "$name.efi" "$output/$name/update/"
  mv "$name.raw" "$output/$name/disk.raw"
  cp "$keys/image.crt" "$output/$name/secure-boot.crt"
  "$here/sbom.py" "$version" "$binary" "$vendor" "$name.manifest" initrd.manifest >"$output/$name/sbom.json"
  grep -aoEm1 'roothash=[0-9a-f]{64}' "$output/$name/update/$name.efi" | cut -d= -f2 >"$output/$name/root-hash"
  echo "Built $output/$name, with root hash $(<"$output/$name/root-hash")."
}

make_signing_key
stage_files
run_mkosi initrd
run_mkosi system --image-version="$version" --initrd="$work/out/initrd.cpio.zst" \
  --secure-boot-key="$keys/image.key" --secure-boot-certificate="$keys/image.crt" \
  --sign-expected-pcr-key="$keys/image.key" --sign-expected-pcr-certificate="$keys/image.crt"
collect
