#!/usr/bin/env bash
# Usage: run.sh [TARGET...]
# Fuzzes each target, or all of them, for FUZZ_SECONDS. It stops at the first fault, and leaves that
# input in tests/fuzz/artifacts. What a run discovers is kept in target/fuzz for the next.
set -euo pipefail
cd "$(dirname "$0")/../.."

prefix=$HOME/.cache/kesbox/tools
PATH=$PATH:$prefix/bin
command -v cargo-fuzz >/dev/null || cargo install cargo-fuzz --version 0.13.2 --locked --debug --root "$prefix"

# The parsers are safe Rust, so they need no sanitizer, and hence no nightly compiler.
# The dev profile keeps the overflow checks, and builds in a fraction of the time.
export CARGO_PROFILE_DEV_OPT_LEVEL=1
options=(--fuzz-dir tests/fuzz --sanitizer none --dev --features libfuzzer)

# Some parsers take a path, so their inputs pass through files.
scratch=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch"' EXIT

targets=("$@")
((${#targets[@]})) || mapfile -t targets < <(ls tests/fuzz/seeds)
for target in "${targets[@]}"; do
  cargo fuzz build "${options[@]}" "$target"
  mkdir -p "target/fuzz/$target"
  TMPDIR=$scratch cargo fuzz run "${options[@]}" "$target" "target/fuzz/$target" "tests/fuzz/seeds/$target" -- \
    -dict=tests/fuzz/awkward.dict -max_total_time="${FUZZ_SECONDS:-60}" -timeout=30 -rss_limit_mb=1024
done
