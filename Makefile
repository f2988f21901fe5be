# Each job first installs what it needs and is missing.

export KESBOX_COMMIT := $(shell git rev-parse HEAD 2>/dev/null)
TOOLS := $(HOME)/.cache/kesbox/tools/bin

.PHONY: build run lint test fuzz bench build-tools test-tools

# With --workspace, the libraries have the features that the tests and the benchmark use.
build: build-tools
	cargo build --release --locked --workspace --bin kesbox

run: build
	softhsm-setup/install.sh
	target/release/kesbox server --dev

lint: test-tools
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --features kesbox-fuzz/libfuzzer-sys -- -D warnings
	git grep -lzE '^(#!/.*\b(ba)?sh|# shellcheck shell=.*)$$' -- ':!*.md' ':!*.rs' \
	  | xargs -0 shellcheck --external-sources
	$(TOOLS)/ruff check --no-cache image tests/e2e
	mypy --strict --cache-dir=target/mypy image/sbom.py
	$(TOOLS)/cargo-deny --workspace --locked check licenses sources

test: test-tools
	cargo test --workspace --locked

fuzz: build-tools
	tests/fuzz/run.sh $(FUZZ)

bench: test-tools
	cargo build --release --workspace --locked
	target/release/kesbox-bench $(BENCH)

build-tools:
	scripts/apt-install.sh build-essential protobuf-compiler libprotobuf-dev

test-tools: build-tools
	tests/install-tools.sh

-include image/*.mk
