# The key server's own settings. The port, `state`, the socket and the store's folder are fixed.
version: v1
address: 0.0.0.0:7373
admin:
  identity: disabled
tls:
  key: secrets/server.key
  cert: server.crt
  ca: ca.crt
state: /var/lib/kesbox/agent
hsm:
  socket: /run/kesbox-hsm.sock
  key: "pkcs11:token=kesbox;object=wrap-1"
keystore:
  sqlite:
    path: /var/lib/kesbox/agent/keys.db
bundles:
  fleet: prod
  trust: trust.json
