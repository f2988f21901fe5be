//! Tests that need root and a whole system: `make test-system` and `make test-image`.

mod appliance;
mod bindings;
mod boot;
mod callers;
mod chart;
mod contents;
mod package;
mod remote;
mod rig;
