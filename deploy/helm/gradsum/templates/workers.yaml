{{- define "gradsum.worker" -}}
{{- $workers := .Values.workers -}}
command: worker
args:
  - --server={{ include "gradsum.coordinatorAddress" . }}
  - --connect-timeout={{ int .Values.connectTimeoutSeconds }}
  - --root=/code
  - --exit-3-on-leave
{{- if int $workers.gpus }}
  - --gpus=all
limits:
  {{ quote $workers.gpuResource }}: {{ int $workers.gpus }}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
{{- else }}
  - --cpus={{ int $workers.cpus }}
{{- end }}
volumes:
  # NCCL and PyTorch need more than a container's 64 MiB.
  - name: shm
    mountPath: /dev/shm
    source: {emptyDir: {medium: Memory, sizeLimit: {{ quote $workers.shmSize }}}}
  {{- if and .Values.code.files .Values.code.volume }}
  {{- fail "give code.files or code.volume, not both" }}
  {{- else if .Values.code.files }}
  - {name: code, mountPath: /code, readOnly: true, source: {configMap: {name: {{ include "gradsum.name" . }}-code}}}
  {{- else if .Values.code.volume }}
  - {name: code, mountPath: /code, readOnly: true, source: {{ toJson .Values.code.volume }}}
  {{- end }}
  {{- with .Values.data.volume }}
  - {name: data, mountPath: /data, readOnly: true, source: {{ toJson . }}}
  {{- end }}
{{- end -}}

{{- if and .Release.IsInstall (gt (int .Values.workers.min) (int .Values.workers.count)) -}}
{{- fail "workers.min is above workers.count, so training would never start" -}}
{{- end -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "-worker") | nindent 2 }}
spec:
  completionMode: Indexed
  # These two may change together while the Job runs.
  completions: {{ int .Values.workers.count }}
  parallelism: {{ int .Values.workers.count }}
  # One worker that keeps failing doesn't end the others.
  backoffLimitPerIndex: {{ int .Values.retries }}
  {{- include "gradsum.failurePolicy" "FailIndex" | nindent 2 }}
  # A worker exits 0 only when the job has finished. That ends those that still wait for a GPU.
  successPolicy:
    rules:
      - succeededCount: 1
  template:
    {{- include "gradsum.pod" (dict "root" . "role" "worker" "own" .Values.workers "extra" (include "gradsum.worker" .)) | nindent 4 }}
