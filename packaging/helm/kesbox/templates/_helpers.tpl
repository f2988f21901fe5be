{{- define "kesbox.labels" -}}
app.kubernetes.io/name: kesbox
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kesbox.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What the join and the server have in common. */}}
{{- define "kesbox.node" -}}
image: {{ .Values.image | quote }}
{{ include "kesbox.confinement" . }}
resources: {{ toJson .Values.resources }}
{{- with .Values.envSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/kesbox, readOnly: true}
  - {name: tls, mountPath: /etc/kesbox-tls, readOnly: true}
  - {name: etcd, mountPath: /etc/kesbox-etcd, readOnly: true}
  - {name: state, mountPath: /var/lib/kesbox, subPath: node}
  - {name: tmp, mountPath: /tmp}
  {{- range $name, $_ := .Values.workers }}
  - {name: socket-{{ $name }}, mountPath: /run/hsm/{{ $name }}, readOnly: true}
  {{- end }}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
