//! The route table: each operation's method, limits and purpose.

use std::sync::LazyLock;
use std::time::Duration;

use http::Method;
use kesbox_policy::{MAX_ARCHIVE_SIZE, Operation};

/// KES's limit, which holds a plaintext of 730 KiB.
const BODY: usize = 1_000_000;
/// Holds a thousand data keys with the longest contexts that MinIO sends.
const BULK_BODY: usize = 4 << 20;

/// The rules that allow all that MinIO calls, and no more.
pub const MINIO_RULES: [&str; 8] = [
    "/v1/api",
    "/v1/key/create/*",
    "/v1/key/decrypt/*",
    "/v1/key/describe/*",
    "/v1/key/generate/*",
    "/v1/key/hmac/*",
    "/v1/key/list/*",
    "/v1/status",
];

pub struct Route {
    pub method: Method,
    /// In bytes. A route with no limit reads no body.
    pub max_body: usize,
    pub timeout: Duration,
    /// A stream has no timeout once it has begun.
    pub is_stream: bool,
    /// Whether `api.<route>.skip_auth` may open it.
    pub may_be_open: bool,
    pub summary: &'static str,
}

pub fn route(operation: Operation) -> &'static Route {
    static TABLE: LazyLock<[Route; Operation::ALL.len()]> =
        LazyLock::new(|| Operation::ALL.map(row));
    &TABLE[operation as usize]
}

fn row(operation: Operation) -> Route {
    use Operation::*;
    match operation {
        KeyGenerate => put(BODY, "Make a data key, and its ciphertext"),
        KeyDecrypt => put(BODY, "Decrypt a ciphertext"),
        KeyEncrypt => put(BODY, "Encrypt a short plaintext"),
        KeyHmac => put(BODY, "Compute the HMAC-SHA-256 of a message"),
        KeyBulkGenerate => put(BULK_BODY, "Make up to 1,000 data keys"),
        KeyBulkDecrypt => put(BULK_BODY, "Decrypt up to 1,000 ciphertexts"),
        KeyRewrap => put(BODY, "Move a ciphertext, or an array of them, to the current version"),
        KeyCreate => put(0, "Create a master key"),
        KeyImport => put(BODY, "Create a master key from given bytes"),
        KeyDescribe => get("Describe a key"),
        KeyList => get("List the keys whose names begin with a prefix"),
        KeyDelete => Route::new(Method::DELETE, 0, "Disable a key, keeping it restorable"),
        KeyRotate => put(0, "Add a key version"),
        KeyRotateHmac => put(0, "Add a key version with a new HMAC key"),
        KeyRetire => put(BODY, "Disable older key versions, keeping them restorable"),
        KeyListDeleted => get("List the deleted keys whose names begin with a prefix"),
        KeyRestore => put(BODY, "Bring back deleted key versions"),
        KeyPurge => put(BODY, "Destroy deleted key versions"),
        KeyVersions => get("List a key's live and deleted versions"),
        PolicyDescribe => get("Describe a policy"),
        PolicyRead => get("Read a policy's rules"),
        PolicyList => get("List policies"),
        IdentityDescribe => get("Describe an identity"),
        IdentityList => get("List identities"),
        IdentitySelf => get("Describe the caller"),
        IdentityBlock => put(4096, "Cut off an identity on every node"),
        BundlePush => put(MAX_ARCHIVE_SIZE as usize, "Hand a signed bundle to the node"),
        BundleActive => get("Download the active bundle"),
        Version => get("The server's version").within(10).probe(),
        Api => get("List the routes").within(10).probe(),
        Ready => get("Whether the node can serve").probe(),
        Status => get("The node's status, in KES's form").probe(),
        Metrics => get("Metrics under KES's names").probe(),
        NodeMetrics => get("All metrics").probe(),
        NodeStatus => get("The state of the HSM, store, bundle, audit log and certificate"),
        OpenApi => get("This API as an OpenAPI document"),
        AuditLog => get("Follow the audit log").stream(),
        ErrorLog => get("Follow the console log").stream(),
    }
}

fn get(summary: &'static str) -> Route {
    Route::new(Method::GET, 0, summary)
}

fn put(max_body: usize, summary: &'static str) -> Route {
    Route::new(Method::PUT, max_body, summary)
}

impl Route {
    /// POST is accepted wherever PUT is.
    pub fn accepts(&self, method: &Method) -> bool {
        *method == self.method || (*method == Method::POST && self.method == Method::PUT)
    }

    fn new(method: Method, max_body: usize, summary: &'static str) -> Self {
        let timeout = Duration::from_secs(15);
        Self { method, max_body, timeout, is_stream: false, may_be_open: false, summary }
    }

    fn within(mut self, seconds: u64) -> Self {
        self.timeout = Duration::from_secs(seconds);
        self
    }

    fn stream(mut self) -> Self {
        self.is_stream = true;
        self
    }

    fn probe(mut self) -> Self {
        self.may_be_open = true;
        self
    }
}
