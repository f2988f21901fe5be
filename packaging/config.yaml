# The key server's settings. install.md in /usr/share/doc/kesbox goes from here to a first data
# key. Relative paths start from this folder.
version: v1

# Use 0.0.0.0:7373 to serve other machines.
address: 127.0.0.1:7373

admin:
  # The identity that may do everything, as `kesbox identity of CERTIFICATE` prints it.
  identity: disabled

tls:
  key: secrets/server.key
  cert: server.crt
  # The authorities that issue clients' certificates, or clients' own self-signed certificates.
  ca: clients
  # API keys have no certificate that an authority could issue, and need this:
  #auth: off

# The audit log, and what this node has seen of the store. The unit can write nowhere else.
state: /var/lib/kesbox/agent

hsm:
  # The worker runs as another user. Its library and PIN are set in /etc/kesbox-hsm.
  socket: /run/kesbox-hsm.sock
  # The token's label, and that of the wrapping key which `kesbox init` creates or adopts.
  key: "pkcs11:token=kesbox;object=wrap-1"
  # Up to two more HSMs, each with a worker that is set in /etc/kesbox-hsm/NAME:
  #standby:
  #  - socket: /run/kesbox-hsm-NAME.sock
  #    key: "pkcs11:token=spare;object=wrap-1"

keystore:
  sqlite:
    path: /var/lib/kesbox/agent/keys.db
  # Or, for several nodes:
  #etcd:
  #  endpoints: ["https://etcd-1.example:2379"]
  #  tls: {ca: etcd-ca.crt, cert: etcd.crt, key: secrets/etcd.key}

# Who may do what. With neither section, only the root identity is served.
#
# Policies that two people sign:
#bundles:
#  fleet: prod
#  trust: trust.json
#  store: s3://bucket/kesbox
#
# Or KES's inline policies:
#policy:
#  my-app:
#    allow: ["/v1/key/generate/my-app*", "/v1/key/decrypt/my-app*"]
#    identities: [THE-APPLICATIONS-IDENTITY]
