must_allow:
  - identity: MinIO, production     # a hash, or a label
    path: /v1/key/generate/minio-1
must_deny:
  - identity: MinIO, production
    path: /v1/key/decrypt/minio-internal
