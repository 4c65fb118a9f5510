{{- if not .Values.token.existingSecret -}}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print (include "gradsum.name" .) "-token") -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "-token") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  # Upgrades and reinstalls keep it, or pods that are still running would refuse the new ones.
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $earlier | quote }}
{{- end }}
