{{- $config := .Values.config -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kesbox.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-nodes
  replicas: {{ .Values.replicas }}
  # One at a time, so that a wrong PIN costs the HSM one attempt and not one for each pod.
  podManagementPolicy: OrderedReady
  selector:
    matchLabels: {{- include "kesbox.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kesbox.labels" . | nindent 8 }}
      annotations:
        # The settings that need a restart. The server reloads the others, and keeps its cache.
        checksum/config: {{ list (pick $config "address" "state" "audit" "keystore") (get (default dict $config.bundles) "fleet") | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before stopping, 15 seconds for requests in progress, and the last checkpoint.
      terminationGracePeriodSeconds: 60
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $name, $value := pick .Values "imagePullSecrets" "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with $value }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kesbox.labels" $ | nindent 14 }}
        {{- end }}
      initContainers:
        {{- range $name, $worker := .Values.workers }}
        - name: hsm-{{ $name }}
          # A sidecar: it starts before the join and outlasts the server.
          restartPolicy: Always
          image: {{ default $.Values.image $worker.image | quote }}
          args:
            - hsm
            - worker
            - --listen=/run/hsm/private/socket
            - {{ quote $worker.module }}
            - /etc/kesbox-hsm/pin
            - /var/lib/kesbox-hsm
          {{- with $worker.env }}
          env:
            {{- range $variable, $value := . }}
            - {name: {{ quote $variable }}, value: {{ quote $value }}}
            {{- end }}
          {{- end }}
          {{- include "kesbox.confinement" $ | nindent 10 }}
          resources: {{ default dict $worker.resources | toJson }}
          volumeMounts:
            - {name: secret-{{ $name }}, mountPath: /etc/kesbox-hsm, readOnly: true}
            - {name: socket-{{ $name }}, mountPath: /run/hsm}
            - {name: state, mountPath: /var/lib/kesbox-hsm, subPath: hsm-{{ $name }}}
            - {name: tmp-{{ $name }}, mountPath: /tmp}
            {{- range $worker.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- end }}
        - name: join
          args: [init, --config, /etc/kesbox/config.yaml, --join, --if-needed]
          {{- include "kesbox.node" . | nindent 10 }}
      containers:
        - name: server
          args: [server, --config, /etc/kesbox/config.yaml]
          {{- include "kesbox.node" . | nindent 10 }}
          ports:
            - {name: https, containerPort: {{ splitList ":" $config.address | last }}}
          # A new pod has no cached keys, so it waits for the HSM and etcd, for a week if need be.
          # Meanwhile a rollout or a drain cannot go on to the pods that still serve.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /v1/ready}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120960
          # Passes through an outage of the HSM or etcd, for as long as cached keys are served.
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: "/v1/ready?warm=true"}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Passes through any outage, as a restart would only lose the cache.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /v1/node/metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Serves on until every proxy has heard that the pod is leaving.
            preStop:
              sleep: {seconds: 5}
      # The mode 288 is 0440.
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        - name: tls
          secret: {secretName: {{ quote .Values.tlsSecret }}, defaultMode: 288}
        - name: etcd
          secret: {secretName: {{ quote .Values.etcdSecret }}, defaultMode: 288}
        - name: tmp
          emptyDir: {}
        {{- range $name, $worker := .Values.workers }}
        - name: secret-{{ $name }}
          secret: {secretName: {{ quote $worker.secret }}, defaultMode: 288}
        - name: socket-{{ $name }}
          emptyDir: {medium: Memory}
        - name: tmp-{{ $name }}
          emptyDir: {medium: Memory}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
