# The package and the appliance. All but `deb` need root.

KESBOX_BINARY ?= target/release/kesbox
# The system tests pack the binary that they were built with, unless one is named.
ifeq ($(origin KESBOX_BINARY),file)
binary := build
endif
SYSTEM_TESTS = cargo test --workspace --locked --test system -- --include-ignored

.PHONY: deb image test-system test-image test-image-quick

deb: $(binary)
	packaging/build-deb.sh $(KESBOX_BINARY) target/deb

image: $(binary)
	image/build.sh $(KESBOX_BINARY) target/image

# The units, the package and the appliance's logic, under systemd in containers.
test-system: test-tools
	cargo clippy --workspace --locked --test system -- -D warnings
	$(SYSTEM_TESTS) --skip boot::

# The whole appliance in QEMU, one machine at a time. Before a release, name the last release's
# kesbox in KESBOX_PREVIOUS_BINARY, which then has to take over from a trial of this one.
test-image: test-tools
	$(SYSTEM_TESTS) boot:: --test-threads=1

test-image-quick: test-tools
	$(SYSTEM_TESTS) boot::a_new_appliance
