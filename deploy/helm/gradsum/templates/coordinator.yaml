{{- define "gradsum.coordinator" -}}
{{- $name := include "gradsum.name" . -}}
command: server
args:
  - /job/job.yaml
  - --out=/out/{{ $name }}
  - --shards={{ include "gradsum.shardCount" . }}
  - --min-workers={{ int .Values.workers.min }}
  - --metrics-listen=0.0.0.0:7102
  - --linger={{ int .Values.lingerSeconds }}
  {{- range .Values.overrides }}
  - {{ quote . }}
  {{- end }}
hostname: coordinator
# Only here: on a worker it would change the owner of every file of the data.
ownsVolumes: true
ports:
  - {name: metrics, containerPort: 7102}
{{- if not .Values.podMonitor.enabled }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "7102"
{{- end }}
volumes:
  - name: job
    mountPath: /job
    readOnly: true
    source: {configMap: {name: {{ $name }}-job}}
  - name: out
    mountPath: /out
    source:
      persistentVolumeClaim:
        claimName: {{ .Values.out.existingClaim | default (print $name "-out") | quote }}
{{- end -}}

apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "-coordinator") | nindent 2 }}
spec:
  backoffLimit: {{ int .Values.retries }}
  {{- include "gradsum.failurePolicy" "FailJob" | nindent 2 }}
  template:
    {{- include "gradsum.pod" (dict "root" . "role" "coordinator" "own" .Values.coordinator "extra" (include "gradsum.coordinator" .)) | nindent 4 }}
