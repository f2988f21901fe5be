# What the roles must and must not be able to do. `kesbox bundle sign --cases` tries each line.
must_allow:
  - {identity: admin, path: /v1/key/create/k}
  - {identity: admin, path: /v1/key/rotate/k}
  - {identity: admin, path: /v1/key/delete/k}
  - {identity: admin, path: /v1/key/restore/k}
  - {identity: admin, path: /v1/bundle/push}
  - {identity: on-call, path: /v1/node/status}
  - {identity: on-call, path: /v1/log/error}
  - {identity: on-call, path: /v1/identity/block/0000000000000000000000000000000000000000000000000000000000000000}
  - {identity: on-call, path: /v1/bundle/push}
  - {identity: auditor, path: /v1/log/audit}
  - {identity: auditor, path: /v1/bundle/active}
  - {identity: auditor, path: /v1/key/versions/k}
must_deny:
  - {identity: admin, path: /v1/key/decrypt/k}
  - {identity: admin, path: /v1/key/generate/k}
  - {identity: admin, path: /v1/key/import/k}
  - {identity: on-call, path: /v1/key/decrypt/k}
  - {identity: on-call, path: /v1/key/generate/k}
  - {identity: on-call, path: /v1/key/create/k}
  - {identity: on-call, path: /v1/key/delete/k}
  - {identity: auditor, path: /v1/key/decrypt/k}
  - {identity: auditor, path: /v1/key/generate/k}
  - {identity: auditor, path: /v1/key/create/k}
  - {identity: auditor, path: /v1/key/delete/k}
  - {identity: auditor, path: /v1/bundle/push}
  - {identity: auditor, path: /v1/identity/block/0000000000000000000000000000000000000000000000000000000000000000}
