{{- if not .Values.token.existingSecret -}}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print (include "gradsum.name" .) "-token") -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "-token") | nindent 2 }}
immutable: true
data:
  # An upgrade keeps it, or new workers could not join the running job.
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
