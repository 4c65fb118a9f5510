{{/*
A pod template. Takes the root, the role's name, its values as `own`, and as `extra` what the role
adds: command, args, and optionally annotations, hostname, ownsVolumes, ports, limits, tolerations and
volumes. A volume there is a name, a mountPath, readOnly and a source.
*/}}
{{- define "gradsum.pod" -}}
{{- $values := .root.Values -}}
{{- $name := include "gradsum.name" .root -}}
{{- $extra := .extra | fromYaml -}}
{{- $listens := eq $extra.command "server" -}}
{{- $volumes := append ($extra.volumes | default list) (dict "name" "tmp" "mountPath" "/tmp" "source" (dict "emptyDir" dict)) -}}
{{- with $values.tls.existingSecret -}}
  {{- $secret := dict "secretName" . -}}
  {{- if not (or $listens $values.tls.mutual) -}}
    {{- $_ := set $secret "items" (list (dict "key" "ca.crt" "path" "ca.crt")) -}}
  {{- end -}}
  {{- $volumes = append $volumes (dict "name" "tls" "mountPath" "/tls" "readOnly" true "source" (dict "secret" $secret)) -}}
{{- end -}}
metadata:
  labels:
    {{- include "gradsum.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
    {{- range $key, $value := .own.podLabels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
  {{- with merge dict (.own.podAnnotations | default dict) ($extra.annotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  restartPolicy: Never
  subdomain: {{ quote $name }}
  {{- with $extra.hostname }}
  hostname: {{ . }}
  {{- end }}
  terminationGracePeriodSeconds: {{ int $values.gracePeriodSeconds }}
  # The pause container is then process 1, and reaps orphaned loaders.
  shareProcessNamespace: true
  # A release named "gradsum" would otherwise set GRADSUM_* variables.
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- range $key, $value := pick .own "affinity" "nodeSelector" "priorityClassName" "runtimeClassName" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- if $listens }}
  # Shards on one node would share its link.
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "gradsum.labels" .root | nindent 10 }}
        matchExpressions:
          - {key: app.kubernetes.io/component, operator: In, values: [coordinator, shard]}
  {{- end }}
  {{- with concat ($extra.tolerations | default list) (.own.tolerations | default list) }}
  tolerations: {{ toJson . }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
    {{- with $values.user }}
    runAsUser: {{ int . }}
    {{- end }}
    {{- if not (kindIs "invalid" $values.group) }}
    runAsGroup: {{ int $values.group }}
    {{- if $extra.ownsVolumes }}
    fsGroup: {{ int $values.group }}
    fsGroupChangePolicy: OnRootMismatch
    {{- end }}
    {{- end }}
  containers:
    - name: gradsum
      image: {{ required "name the image, as in --set image=REGISTRY/gradsum:cuda" $values.image | quote }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: [{{ $extra.command }}]
      args:
        {{- include "gradsum.literalArgs" $extra.args | trim | nindent 8 }}
        {{- if $listens }}
        - --listen=0.0.0.0:7100
        # Kubernetes' probes can't use TLS.
        - --health-listen=0.0.0.0:7101
        {{- end }}
        {{- with include "gradsum.tlsArgs" (dict "root" .root "listens" $listens) | trim }}
        {{- nindent 8 . }}
        {{- end }}
        {{- with include "gradsum.literalArgs" .own.args | trim }}
        {{- nindent 8 . }}
        {{- end }}
      env:
        - name: GRADSUM_TOKEN
          valueFrom:
            secretKeyRef:
              name: {{ $values.token.existingSecret | default (print $name "-token") | quote }}
              key: token
        # For libraries' caches. The root is read-only, and the user may not be in /etc/passwd.
        - {name: HOME, value: /tmp}
        - {name: USER, value: gradsum}
        {{- range .own.env }}
        - {{ toJson . }}
        {{- end }}
      {{- $resources := deepCopy (.own.resources | default dict) }}
      {{- with $extra.limits }}
      {{- $resources = merge $resources (dict "limits" .) }}
      {{- end }}
      resources: {{ toJson $resources }}
      {{- if $listens }}
      ports:
        - {name: grpc, containerPort: 7100}
        - {name: health, containerPort: 7101}
        {{- range $extra.ports }}
        - {{ toJson . }}
        {{- end }}
      startupProbe:
        grpc: {port: 7101}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        grpc: {port: 7101}
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        grpc: {port: 7101, service: ready}
        timeoutSeconds: 5
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        {{- range $volumes }}
        - {{ omit . "source" | toJson }}
        {{- end }}
  volumes:
    {{- range $volumes }}
    - {{ merge (pick . "name") .source | toJson }}
    {{- end }}
{{- end -}}
