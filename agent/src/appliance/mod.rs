//! The appliance: a machine with no shell, managed over one port.
//!
//! ```text
//! client ── TLS ── gateway (unprivileged) ── Unix socket ── control (root) ── systemd's tools
//! ```
//!
//! The gateway only proves who is calling. Control trusts it for nothing more: whatever changes
//! an enrolled appliance is a doubly signed bundle that control verifies itself.

pub mod bindings;
mod boot;
pub mod channel;
pub mod client;
pub mod control;
mod credentials;
mod disk;
pub mod disk_recovery;
mod firewall;
pub mod gateway;
pub mod protocol;
pub mod remote;
pub mod settings;
mod signers;
mod stored;
mod system;
pub mod update;

const AGENT_PORT: u16 = 7373;
const GATEWAY_PORT: u16 = 7374;

/// Where the encrypted partition is mounted. Nothing else outlives a reboot.
const STATE: &str = "/var/lib/kesbox";
const AGENT_STATE: &str = "/var/lib/kesbox/agent";
/// The store's shares, as they were issued. The running agent cannot write here.
const SHARES: &str = "/var/lib/kesbox/shares";
/// Root's own part of the state.
const CONTROL_STATE: &str = "/var/lib/kesbox/appliance";

const RUNTIME: &str = "/run/kesbox";
const CONTROL_SOCKET: &str = "/run/kesbox/control.sock";
const AGENT_CONFIG: &str = "/etc/kesbox/config.yaml";
