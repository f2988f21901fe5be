#!/usr/bin/env bash
# Builds the first release from git's history, for the tests of the upgrade, and puts it at $1.
set -euo pipefail

commit=a32eb5d
destination=$(realpath -m "$1")
cd "$(dirname "$0")/.."

if ! git cat-file -e "$commit^{commit}"; then
  echo "Error: the tests need commit $commit; fetch the whole history with git fetch --unshallow" >&2
  exit 1
fi
echo "Building release $commit into $destination"
build=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git archive "$commit" | tar -x -C "$work"
cp .cargo/config.toml "$work/.cargo/"
cd "$work"

# The libraries are shared with the tests' own build: it has the same flags, and naming a test
# target selects the same features.
# Cargo keeps what a workspace wrapper built under other names, so today's crates are left alone.
export CARGO_BUILD_BUILD_DIR=$build CARGO_TARGET_DIR=$work/target RUSTC_WORKSPACE_WRAPPER=/usr/bin/env
# A shared library is the exception: its name is fixed, so the old one would pass for today's.
trap 'cargo clean --quiet --package kesbox-fault-module; rm -rf "$work"' EXIT
cargo build --workspace --locked --bin kesbox --test crypto
install -D --strip target/debug/kesbox "$destination.new"
mv "$destination.new" "$destination"
