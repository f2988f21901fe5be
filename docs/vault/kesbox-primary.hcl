# For the people who hold the primary role. Attach it to the identity group
# "policy-bundle-primary". On its own it signs nothing: see approval.hcl.

# The template resolves only for a member of that group. For any other token,
# such as a service's, Vault drops the rule.
path "transit/sign/{{identity.groups.names.policy-bundle-primary.name}}" {
  capabilities        = ["update"]
  required_parameters = ["input"]
  allowed_parameters = {
    # Not base64, so it cannot be signed. An empty list would allow any input.
    "input"       = ["no approval is open"]
    "key_version" = []
  }
}

path "transit/keys/policy-bundle-primary" {
  capabilities = ["read"]
}

# Someone who is given both roles can sign for neither.
path "transit/sign/policy-bundle-secondary" {
  capabilities = ["deny"]
}
