{{- /* Refuses values with which no pod could serve, or with which the server would see a PIN. */}}
{{- $config := .Values.config }}
{{- $needed := dict "image" .Values.image "config.hsm.key" $config.hsm.key }}
{{- $_ := set $needed "config.keystore.etcd.endpoints" $config.keystore.etcd.endpoints }}
{{- with $config.bundles }}
  {{- $_ := set $needed "config.bundles.fleet" .fleet }}
  {{- $_ := set $needed "trust" $.Values.trust }}
{{- end }}

{{- $sockets := list }}
{{- range $name, $worker := .Values.workers }}
  {{- $sockets = append $sockets (printf "/run/hsm/%s/private/socket" $name) }}
  {{- $_ := set $needed (printf "workers.%s.module" $name) $worker.module }}
  {{- $_ := set $needed (printf "workers.%s.secret" $name) $worker.secret }}
  {{- if has $worker.secret (compact (list $.Values.tlsSecret $.Values.etcdSecret $.Values.envSecret)) }}
    {{- fail (printf "workers.%s.secret is also given to the server; keep the PIN in a Secret of its own" $name) }}
  {{- end }}
{{- end }}

{{- $missing := list }}
{{- range $name, $value := $needed }}
  {{- if not $value }}{{ $missing = append $missing $name }}{{ end }}
{{- end }}
{{- with $missing }}{{ fail (printf "set these values: %s" (join ", " .)) }}{{ end }}

{{- range concat (list $config.hsm $config.hsm.next) (default list $config.hsm.standby) | compact }}
  {{- if or .module .pin_file .env }}
    {{- fail "config.hsm takes no module, pin_file or env here; give them under workers" }}
  {{- end }}
  {{- if and .socket (not (has .socket $sockets)) }}
    {{- fail (printf "no worker listens on %s; there are %s" .socket (join ", " $sockets)) }}
  {{- end }}
{{- end }}

{{- if not (hasPrefix "/var/lib/kesbox/" $config.state) }}
  {{- fail "config.state must be inside /var/lib/kesbox, or a restart would lose the audit log" }}
{{- end }}
