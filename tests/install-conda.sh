#!/usr/bin/env bash
# Installs those of the programs in conda-programs.txt that are missing.
set -euo pipefail

# tests/harness looks in its bin. That holds links to the listed programs alone, so the OpenSSL
# and Python that come with them do not take the place of Debian's.
prefix=$HOME/.cache/kesbox/conda

declare -A missing=()
programs=()
while read -r program environment packages; do
  [[ ! -x $prefix/bin/$program ]] || continue
  missing[$environment]+=" $packages"
  programs+=("$prefix/$environment/bin/$program")
done < <(grep -v '^#' "$(dirname "$0")/conda-programs.txt")
((${#programs[@]})) || exit 0

if ! command -v micromamba >/dev/null; then
  cat >&2 <<END
Error: this needs programs from conda-forge, and micromamba is not on PATH. "make test" needs none.
It is a single program: take bin/micromamba from conda-forge's "micromamba" package, or follow
"Micromamba Installation" in the Mamba manual. Then run this again.
END
  exit 1
fi

for environment in "${!missing[@]}"; do
  read -ra wanted <<<"${missing[$environment]}"
  echo "Installing from conda-forge into $prefix/$environment: ${wanted[*]}"
  action=create
  [[ ! -d $prefix/$environment/conda-meta ]] || action=install
  micromamba "$action" --yes --quiet --prefix "$prefix/$environment" \
    --override-channels --channel conda-forge "${wanted[@]}"
done
mkdir -p "$prefix/bin"
ln -sft "$prefix/bin" "${programs[@]}"
