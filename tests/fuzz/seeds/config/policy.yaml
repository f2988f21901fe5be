allow:
  - /v1/status
  - /v1/key/generate/minio-*
  - /v1/key/decrypt/minio-*
deny:
  - /v1/key/*/minio-internal*
identities:
  - 87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7
labels:                   # optional; the review shows them
  87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7: MinIO, production
