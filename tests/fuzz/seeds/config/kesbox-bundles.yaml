admin: {identity: disabled}
tls: {key: k, cert: c, auth: "off"}
hsm:
  module: libsofthsm2.so
  key: "pkcs11:token=kesbox;object=wrap-1"
  pin_file: hsm.pin
  next: {key: "pkcs11:id=%02", timeout: 2s}
keystore:
  etcd: {endpoints: ["http://127.0.0.1:2379"]}
bundles: {fleet: prod, trust: trust.json, store: "s3://bucket/prefix", poll: 10s}
