# The image that `make container` built, in your registry.
image: ""
imagePullSecrets: []
replicas: 3

# Secrets with tls.crt, tls.key and ca.crt, as cert-manager writes them. In the first, the
# certificate is the server's and ca.crt vouches for clients. The second is for reaching etcd.
tlsSecret: kesbox-tls
etcdSecret: kesbox-etcd
# A Secret of variables for the server, such as AWS_ACCESS_KEY_ID or a ${NAME} in `config`.
envSecret: ""
# The signers' trust file: --set-file trust=trust.json
trust: ""

# The server's configuration file. What you give is merged into this.
config:
  version: v1
  address: 0.0.0.0:7373
  admin: {identity: disabled}
  state: /var/lib/kesbox/agent
  tls:
    cert: /etc/kesbox-tls/tls.crt
    key: /etc/kesbox-tls/tls.key
    ca: /etc/kesbox-tls/ca.crt
  # The probes present no certificate.
  api:
    /v1/ready: {skip_auth: true}
    /v1/node/metrics: {skip_auth: true}
  hsm:
    key: ""
    socket: /run/hsm/main/private/socket
  keystore:
    etcd:
      endpoints: []
      tls:
        cert: /etc/kesbox-etcd/tls.crt
        key: /etc/kesbox-etcd/tls.key
        ca: /etc/kesbox-etcd/ca.crt
  # Set this to null to use inline policies under `policy`.
  bundles:
    fleet: ""
    trust: trust.json

# A sidecar for each HSM. The socket of the one called NAME is /run/hsm/NAME/private/socket, which
# is how `config.hsm.standby` and `config.hsm.next` refer to a further one.
workers:
  main:
    # The vendor's library, in the image.
    module: ""
    # A Secret with the key `pin`, and any files that the library reads. Only this sidecar mounts
    # it, at /etc/kesbox-hsm.
    secret: kesbox-hsm
    # Another image for this sidecar, with the same release of kesbox.
    image: ""
    env: {}
    volumeMounts: []
    resources:
      requests: {cpu: 10m, memory: 64Mi}

# Each pod's volume holds its audit log, its memory of the store, and its record of logins.
storage:
  size: 4Gi
  className: ""

# Further volumes, and where the server mounts them.
volumes: []
volumeMounts: []

resources:
  requests: {cpu: 100m, memory: 256Mi}
# Set the three numbers to null where the cluster assigns them.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
serviceAccountName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
