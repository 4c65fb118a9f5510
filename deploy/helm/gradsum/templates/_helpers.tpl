{{- define "gradsum.name" -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,49}[a-z0-9])?$" .Release.Name) -}}
{{- fail "the release's name becomes part of host names, so it must start with a letter, have no dots, and have at most 51 characters" -}}
{{- end -}}
{{- .Release.Name -}}
{{- end -}}

{{/* No version: a Job's pods can't be changed by an upgrade. */}}
{{- define "gradsum.labels" -}}
app.kubernetes.io/name: gradsum
app.kubernetes.io/instance: {{ include "gradsum.name" . | quote }}
{{- end -}}

{{/* Takes the root and what follows the release's name. */}}
{{- define "gradsum.metadata" -}}
name: {{ print (include "gradsum.name" .root) .suffix | quote }}
labels:
  {{- include "gradsum.labels" .root | nindent 2 }}
{{- end -}}

{{/* While the pod is pending, a shorter name such as coordinator.run could resolve in public DNS. */}}
{{- define "gradsum.coordinatorAddress" -}}
coordinator.{{ include "gradsum.name" . }}.{{ .Release.Namespace }}.svc:7100
{{- end -}}

{{/*
By default one for each worker. An upgrade keeps the number, since a running job can't change it.
*/}}
{{- define "gradsum.shardCount" -}}
{{- $name := include "gradsum.name" . -}}
{{- if .Values.shards.count -}}
{{- int .Values.shards.count -}}
{{- else if .Release.IsUpgrade -}}
{{- lookup "batch/v1" "Job" .Release.Namespace (print $name "-shard") | dig "spec" "completions" 0 | add1 -}}
{{- else -}}
{{- int .Values.workers.count -}}
{{- end -}}
{{- end -}}

{{/* List items. Kubernetes would expand $(NAME) in them, and takes $$ for $. */}}
{{- define "gradsum.literalArgs" -}}
{{- range . }}
- {{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}

{{/* Takes the root and whether the process listens. */}}
{{- define "gradsum.tlsArgs" -}}
{{- $tls := .root.Values.tls -}}
{{- if $tls.existingSecret }}
- --tls-ca=/tls/ca.crt
- {{ print "--tls-name=" $tls.serverName | quote }}
{{- if or .listens $tls.mutual }}
- --tls-cert=/tls/tls.crt
- --tls-key=/tls/tls.key
{{- end }}
{{- if and .listens $tls.mutual }}
- --mutual-tls
{{- end }}
{{- else if $tls.mutual }}
{{- fail "tls.mutual needs tls.existingSecret" }}
{{- end }}
{{- end -}}

{{/* Takes the action for exit code 2, which a retry won't mend. Code 3 is a stop on request. */}}
{{- define "gradsum.failurePolicy" -}}
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - type: DisruptionTarget
          status: "True"
    - action: Ignore
      onExitCodes: {containerName: gradsum, operator: In, values: [3]}
    - action: {{ . }}
      onExitCodes: {containerName: gradsum, operator: In, values: [2]}
{{- end -}}
