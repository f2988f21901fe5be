//! The KMS plugin's messages and key IDs.

use kesbox::kms::key_id::KeyId;
use kesbox::kms::messages::{DecryptRequest, EncryptRequest, StatusRequest, frame, unframe};
use kesbox_policy::is_valid_name;

/// Few mutations keep a frame's lengths right, so the input is also tried as a bare ID.
pub fn check(input: &[u8]) -> bool {
    check_frame(input) | str::from_utf8(input).is_ok_and(check_id)
}

fn check_frame(input: &[u8]) -> bool {
    let _ = (unframe::<StatusRequest>(input), unframe::<EncryptRequest>(input));
    let Ok(request) = unframe::<DecryptRequest>(input) else { return false };
    let again: DecryptRequest = unframe(&frame(&request)).unwrap();
    assert_eq!((&again.ciphertext, &again.key_id), (&request.ciphertext, &request.key_id));
    check_id(&request.key_id)
}

fn check_id(text: &str) -> bool {
    let Some(id) = KeyId::parse(text) else { return false };
    // The name becomes part of a path, and Kubernetes limits the length.
    assert!(is_valid_name(&id.version.key) && text.len() <= 1024);
    true
}
