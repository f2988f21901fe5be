# An open approval: one person may sign one digest. `kesbox signer approval`
# fills in this template. Delete the policy to close the approval.
#
# It grants no capability. Vault merges it with the person's role policy, whose
# list of inputs then gains this digest.
path "$MOUNT/sign/$KEY" {
  capabilities = []
  allowed_parameters = {
    "input" = [$DIGESTS]
  }
}
