version: v1
address: :7373
admin: {identity: abababababababababababababababababababababababababababababababab}
tls: {key: server.key, cert: server.crt, auth: on, ca: ca.crt}
api:
  /v1/ready: {skip_auth: true, timeout: 15s}
policy:
  app:
    allow: &rules
      - /v1/key/*
    deny: ["/v1/key/*/secret*"]
    identities: [87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7, _]
cache: {expiry: {any: 5m0s, unused: 20s}}
log: {error: warn+2, audit: off}
keys: [{name: my-key}]
hsm:
  module: libsofthsm2.so
  key: "pkcs11:token=kesbox;object=wrap-1"
  pin_file: hsm.pin
  next: {key: "pkcs11:id=%02", timeout: 2s}
keystore:
  sqlite: {path: keys.db}
audit: {budget: 1GiB}
