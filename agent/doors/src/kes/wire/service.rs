//! Replies about the server itself.

use serde::{Deserialize, Serialize};

/// Every error reply, and each line of `/v1/log/error`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Message {
    pub message: String,
}

/// `/version`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Version {
    pub version: String,
    pub commit: String,
}

/// One entry of `/v1/api`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiRoute {
    pub method: String,
    pub path: String,
    pub max_body: usize,
    /// In seconds; 0 is none.
    pub timeout: u64,
}

/// `/v1/status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub os: String,
    pub arch: String,
    /// In seconds.
    pub uptime: u64,
    pub num_cpu: usize,
    pub num_cpu_used: usize,
    pub mem_heap_used: u64,
    pub mem_stack_used: u64,
    /// In milliseconds, at least 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keystore_latency: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keystore_unreachable: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keystore_unavailable: bool,
}
