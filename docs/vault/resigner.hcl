# For the re-signer's short-lived token. `kesbox bundle resign --vault-policy`
# fills in this template with digests that already carry both signatures.
path "$MOUNT/sign/$KEY" {
  capabilities        = ["update"]
  required_parameters = ["input", "key_version"]
  allowed_parameters = {
    "key_version" = ["$VERSION"]
    "input"       = [$DIGESTS]
  }
}
