# Written by `kesbox server --dev`. Everything in this folder is for trials only.
version: v1
address: 127.0.0.1:7373
admin: {identity: "@ROOT@"}
tls: {key: server.key, cert: server.crt, auth: "off"}
hsm:
  module: libsofthsm2.so
  key: "pkcs11:token=kesbox;object=wrap-1"
  pin_file: kesbox.pin
  env: {SOFTHSM2_CONF: @SOFTHSM2_CONF@}
keystore:
  sqlite: {path: keys.db}
bundles: {fleet: dev, trust: trust.json, store: artifacts, poll: 1s}
