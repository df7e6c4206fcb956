{{- $name := include "shardwright.name" . }}
{{- $labels := merge (include "shardwright.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
  # The namespace label is that of the resource, not of the operator.
  podMetricsEndpoints: [{port: http, honorLabels: true}]
{{- range $suffix, $label := dict "agents" "tablet" "poolers" "pooler" "routers" "router" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-{{ $suffix }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ if $.Values.watchNamespace }}{matchNames: [{{ $.Values.watchNamespace | quote }}]}{{ else }}{any: true}{{ end }}
  selector:
    matchExpressions: [{key: shardwright.io/{{ $label }}, operator: Exists}]
  podMetricsEndpoints: [{port: agent-metrics}]
{{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  shardwright.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
