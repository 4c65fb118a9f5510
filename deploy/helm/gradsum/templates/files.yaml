{{- if not (contains ":" .Values.job) -}}
{{- fail "give the job file's text, as in --set-file job=job.yaml" -}}
{{- end -}}
# Immutable, since a pod that restarts must find what the others are running.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "-job") | nindent 2 }}
immutable: true
data:
  job.yaml: {{ quote .Values.job }}
{{- with .Values.code.files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gradsum.metadata" (dict "root" $ "suffix" "-code") | nindent 2 }}
immutable: true
data:
  {{- range $file, $text := . }}
  {{ quote $file }}: {{ quote $text }}
  {{- end }}
{{- end }}
