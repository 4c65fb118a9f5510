{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "") | nindent 2 }}
    {{- range $key, $value := .Values.podMonitor.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gradsum.labels" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  podMetricsEndpoints:
    - port: metrics
{{- end }}
