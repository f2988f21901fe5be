apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kesbox.labels" . | nindent 4 }}
data:
  config.yaml: {{ toYaml .Values.config | toJson }}
  {{- with .Values.trust }}
  trust.json: {{ toJson . }}
  {{- end }}
