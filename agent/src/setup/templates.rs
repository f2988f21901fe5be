//! The rules for each role, and for each kind of client. `NAME` stands for an application's name.

use std::fmt::Write;

use kesbox_policy::Operation::{self, *};

/// The templates that get a policy and a certificate at once.
pub const ROLES: [&str; 3] = ["admin", "on-call", "auditor"];
pub const CASES: &str = include_str!("cases.yaml");
/// How the names of an application's keys begin.
pub const OWN_KEYS: &str = "NAME-";

const LOOK: &[Operation] = &[
    KeyList,
    KeyListDeleted,
    KeyDescribe,
    KeyVersions,
    PolicyList,
    PolicyDescribe,
    PolicyRead,
    IdentityList,
    IdentityDescribe,
    BundleActive,
    Status,
    NodeStatus,
];
const WATCH: &[Operation] = &[Ready, Api, OpenApi, Metrics, NodeMetrics, ErrorLog];
const RESPOND: &[Operation] = &[IdentityBlock, BundlePush];
/// Without import, which would let an admin know an application's master key.
const MANAGE: &[Operation] =
    &[KeyCreate, KeyRotate, KeyRotateHmac, KeyRetire, KeyDelete, KeyRestore, KeyPurge];

const TEMPLATES: [(&str, &str, &[&[Operation]]); 11] = [
    ("admin", "Manages every key, and uses none", &[MANAGE, RESPOND, WATCH, &[AuditLog], LOOK]),
    ("on-call", "Finds faults and cuts clients off; changes no key", &[RESPOND, WATCH, LOOK]),
    ("auditor", "Reads the rules and follows requests; changes nothing", &[&[AuditLog], LOOK]),
    (
        "app",
        "A program of your own, through KES's API or a Transit library such as hvac",
        &[&[KeyGenerate, KeyEncrypt, KeyDecrypt, KeyHmac, KeyDescribe, KeyList, Status]],
    ),
    (
        "minio",
        "MinIO",
        &[&[KeyCreate, KeyGenerate, KeyDecrypt, KeyDescribe, KeyHmac, KeyList, Status, Api]],
    ),
    ("kubernetes", "`kesbox kms-plugin`", &[&[KeyEncrypt, KeyDecrypt, KeyDescribe]]),
    ("vault", "A Vault that unseals itself", &[&[KeyEncrypt, KeyDecrypt]]),
    ("sops", "SOPS", &[&[KeyEncrypt, KeyDecrypt]]),
    ("opentofu", "OpenTofu's state encryption", &[&[KeyGenerate, KeyDecrypt]]),
    ("seaweedfs", "SeaweedFS", &[&[KeyEncrypt, KeyDecrypt, KeyDescribe]]),
    ("ceph", "Ceph's gateway", &[&[KeyGenerate, KeyDecrypt]]),
];

/// Each template's name and text.
pub fn all() -> impl Iterator<Item = (&'static str, String)> {
    TEMPLATES.into_iter().map(|(name, purpose, operations)| {
        let prefix = if ROLES.contains(&name) { "" } else { OWN_KEYS };
        let mut text = format!("# {purpose}.\nallow:\n");
        for operation in operations.concat() {
            let names = if operation.takes_argument() { &format!("{prefix}*") } else { "" };
            let _ = writeln!(text, "  - {}{names}", operation.path());
        }
        (name, text)
    })
}
