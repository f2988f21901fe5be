# For the people who hold the secondary role. Attach it to the identity group
# "policy-bundle-secondary". On its own it signs nothing: see approval.hcl.

# The template resolves only for a member of that group. For any other token,
# such as a service's, Vault drops the rule.
path "transit/sign/{{identity.groups.names.policy-bundle-secondary.name}}" {
  capabilities        = ["update"]
  required_parameters = ["input"]
  allowed_parameters = {
    # Not base64, so it cannot be signed. An empty list would allow any input.
    "input"       = ["no approval is open"]
    "key_version" = []
  }
}

path "transit/keys/policy-bundle-secondary" {
  capabilities = ["read"]
}

# Someone who is given both roles can sign for neither.
path "transit/sign/policy-bundle-primary" {
  capabilities = ["deny"]
}
