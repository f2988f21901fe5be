//! The KMS plugin's messages and key IDs.

use kesbox::kms::key_id::KeyId;
use kesbox::kms::messages::{DecryptRequest, EncryptRequest, StatusRequest, frame, unframe};
use kesbox_policy::is_valid_name;

pub fn check(input: &[u8]) -> bool {
    let _ = (unframe::<StatusRequest>(input), unframe::<EncryptRequest>(input));
    let Ok(request) = unframe::<DecryptRequest>(input) else { return false };
    let again: DecryptRequest = unframe(&frame(&request)).unwrap();
    assert_eq!((&again.ciphertext, &again.key_id), (&request.ciphertext, &request.key_id));
    let Some(id) = KeyId::parse(&request.key_id) else { return false };
    // The name becomes part of a path, and Kubernetes limits the length.
    assert!(is_valid_name(&id.version.key) && request.key_id.len() <= 1024);
    true
}
