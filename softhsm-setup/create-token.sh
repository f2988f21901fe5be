#!/usr/bin/env bash
# Makes a SoftHSM2 token for a trial, with random PINs, and prints the settings that use it.
set -euo pipefail

fail() {
  echo "Error: $*" >&2
  exit 1
}

if (($# != 1)) || [[ $1 == -* ]]; then
  echo "Usage: $0 NEW_FOLDER" >&2
  exit 2
fi
folder=$(realpath --canonicalize-missing -- "$1")
# SoftHSM's configuration has no quoting, and kesbox's expands variables.
[[ $folder != *[\#\$\"\\=[:cntrl:]]* ]] || fail "choose a path without # \$ \" \\ = or control characters"
[[ ! -e $folder ]] || fail "$folder exists and may hold keys; name a new folder"
"$(dirname "$0")/install.sh" >&2

umask 077
mkdir -p "$folder/tokens"
printf 'directories.tokendir = %s\nlog.level = ERROR\n' "$folder/tokens" >"$folder/softhsm2.conf"
for role in hsm officer; do
  head -c 18 /dev/urandom | base64 >"$folder/$role.pin"
done
SOFTHSM2_CONF=$folder/softhsm2.conf softhsm2-util --init-token --free --label kesbox \
  --pin "$(<"$folder/hsm.pin")" --so-pin "$(<"$folder/officer.pin")" >/dev/null

echo "Made a token in $folder. Add this to the configuration, then run \`kesbox init\`:" >&2
cat <<END
hsm:
  module: libsofthsm2.so
  key: "pkcs11:token=kesbox;object=wrap-1"
  pin_file: "$folder/hsm.pin"
  env: {SOFTHSM2_CONF: "$folder/softhsm2.conf"}
END
