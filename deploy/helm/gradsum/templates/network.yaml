# Gives the pods their names: coordinator.RELEASE, RELEASE-shard-0.RELEASE and so on.
apiVersion: v1
kind: Service
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "") | nindent 2 }}
spec:
  clusterIP: None
  # Members dial a server before it is ready, and a failed lookup would be cached.
  publishNotReadyAddresses: true
  selector:
    {{- include "gradsum.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7100}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gradsum.metadata" (dict "root" . "suffix" "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gradsum.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "gradsum.labels" . | nindent 14 }}
      ports:
        - port: 7100
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: 7102
    {{- end }}
{{- end }}
