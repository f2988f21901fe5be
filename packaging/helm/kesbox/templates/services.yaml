apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "kesbox.labels" . | nindent 4 }}
spec:
  selector: {{- include "kesbox.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 7373, targetPort: https}
---
# Names each pod, ready or not, for `kesbox status` and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  labels: {{- include "kesbox.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kesbox.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 7373, targetPort: https}
