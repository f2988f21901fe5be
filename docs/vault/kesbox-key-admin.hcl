# For whoever creates, rotates and retires the signing keys. They can neither
# sign nor make a key exportable.

path "transit/keys/policy-bundle-primary" {
  capabilities       = ["create", "read", "update"]
  allowed_parameters = { "type" = ["ed25519"] }
}

path "transit/keys/policy-bundle-primary/rotate" {
  capabilities = ["update"]
}

path "transit/keys/policy-bundle-primary/config" {
  capabilities       = ["update"]
  allowed_parameters = { "min_decryption_version" = [], "min_encryption_version" = [] }
}

path "transit/keys/policy-bundle-primary/trim" {
  capabilities = ["update"]
}

path "transit/keys/policy-bundle-secondary" {
  capabilities       = ["create", "read", "update"]
  allowed_parameters = { "type" = ["ed25519"] }
}

path "transit/keys/policy-bundle-secondary/rotate" {
  capabilities = ["update"]
}

path "transit/keys/policy-bundle-secondary/config" {
  capabilities       = ["update"]
  allowed_parameters = { "min_decryption_version" = [], "min_encryption_version" = [] }
}

path "transit/keys/policy-bundle-secondary/trim" {
  capabilities = ["update"]
}
