# Each job first installs what it needs and is missing.

export KESBOX_COMMIT := $(shell git rev-parse HEAD 2>/dev/null)
CONDA := $(HOME)/.cache/kesbox/conda/bin

.PHONY: container build run lint test test-conda fuzz bench build-tools test-tools conda-tools container-tools

# With --workspace, the libraries have the features that the tests and the benchmark use.
build: build-tools
	cargo build --release --locked --workspace --bin kesbox

run: build-tools
	softhsm-setup/install.sh
	cargo build --profile trial --locked --package kesbox
	target/trial/kesbox server --dev

lint: conda-tools
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --features kesbox-fuzz/libfuzzer-sys -- -D warnings
	git grep -lzE '^(#!/.*\b(ba)?sh|# shellcheck shell=.*)$$' -- ':!*.md' ':!*.rs' \
	  | xargs -0 shellcheck --external-sources
	$(CONDA)/ruff check --no-cache image tests/e2e
	mypy --strict --cache-dir=target/mypy image/sbom.py
	$(CONDA)/cargo-deny --workspace --locked check licenses sources

test: test-tools
	cargo test --workspace --locked

# Exactly the tests that `make test` leaves out: those marked #[ignore = "needs conda-forge"].
test-conda: conda-tools
	cargo test --workspace --locked -- --ignored

fuzz: build-tools
	tests/fuzz/run.sh $(FUZZ)

bench: conda-tools
	cargo build --release --workspace --locked
	target/release/kesbox-bench $(BENCH)

build-tools:
	scripts/apt-install.sh build-essential protobuf-compiler libprotobuf-dev

test-tools: build-tools
	tests/install-tools.sh

conda-tools: test-tools
	tests/install-conda.sh
	tests/install-ceph.sh

test-system test-image test-image-quick: conda-tools
test-system: container-tools

container-tools:
	scripts/apt-install.sh runc umoci

-include image/*.mk

# After image.mk, which says which binary to pack.
container: $(binary)
	packaging/build-container.sh $(KESBOX_BINARY) target/container
