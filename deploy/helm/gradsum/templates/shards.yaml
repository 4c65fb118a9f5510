{{- define "gradsum.shard" -}}
command: server
args:
  - --join={{ include "gradsum.coordinatorAddress" . }}
  - --connect-timeout={{ int .Values.connectTimeoutSeconds }}
{{- end -}}

{{- with sub (int (include "gradsum.shardCount" .)) 1 -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gradsum.metadata" (dict "root" $ "suffix" "-shard") | nindent 2 }}
spec:
  completionMode: Indexed
  completions: {{ . }}
  parallelism: {{ . }}
  backoffLimitPerIndex: {{ int $.Values.retries }}
  {{- include "gradsum.failurePolicy" "FailJob" | nindent 2 }}
  # A shard exits 0 only when the job has finished. That ends any that is still pending.
  successPolicy:
    rules:
      - succeededCount: 1
  template:
    {{- include "gradsum.pod" (dict "root" $ "role" "shard" "own" $.Values.shards "extra" (include "gradsum.shard" $)) | nindent 4 }}
{{- end }}
