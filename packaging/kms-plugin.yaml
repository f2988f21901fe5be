# A static Pod for /etc/kubernetes/manifests on each control-plane node. It runs the node's own
# /usr/bin/kesbox, so the image need only be the Debian release that built it.
apiVersion: v1
kind: Pod
metadata:
  name: kesbox-kms-plugin
  namespace: kube-system
spec:
  priorityClassName: system-node-critical
  # The cluster's own network needs the API server, which needs this.
  hostNetwork: true
  automountServiceAccountToken: false
  containers:
    - name: plugin
      image: docker.io/library/debian:12-slim
      command: [/usr/bin/kesbox, kms-plugin, --socket, /var/lib/kesbox-kms/kms.sock, --key, kubernetes]
      env:
        - {name: MINIO_KES_SERVER, value: "kesbox-1.example:7373,kesbox-2.example:7373"}
        - {name: MINIO_KES_CERT_FILE, value: /etc/kesbox-kms/client.crt}
        - {name: MINIO_KES_KEY_FILE, value: /etc/kesbox-kms/client.key}
        - {name: KESBOX_CA, value: /etc/kesbox-kms/ca.crt}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      securityContext:
        # The API server's user, since only the socket's owner can open it.
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: program, mountPath: /usr/bin/kesbox, readOnly: true}
        - {name: credentials, mountPath: /etc/kesbox-kms, readOnly: true}
        - {name: socket, mountPath: /var/lib/kesbox-kms}
  volumes:
    - {name: program, hostPath: {path: /usr/bin/kesbox, type: File}}
    - {name: credentials, hostPath: {path: /etc/kesbox-kms, type: Directory}}
    - {name: socket, hostPath: {path: /var/lib/kesbox-kms, type: DirectoryOrCreate}}
