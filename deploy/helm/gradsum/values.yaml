# The image that deploy/Dockerfile builds, or one made from it. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The job file's text, as in --set-file job=job.yaml. Its relative paths are under /code. Required.
job: ""
# Such as [optimizer.lr=0.01].
overrides: []

# What workers see at /code: small files by name, or a volume's source. Otherwise the image's /code.
code:
  files: {}   # as in --set-file 'code.files.task\.py=task.py'
  volume: {}  # such as {persistentVolumeClaim: {claimName: code}}

# What workers see at /data.
data:
  volume: {}

# The run folder, which only the coordinator mounts. It is /out/RELEASE.
out:
  existingClaim: ""  # Default: a new claim, which `helm uninstall` keeps
  size: 20Gi
  storageClass: ""

# Each of the three roles takes args, env, resources, nodeSelector, tolerations, affinity,
# priorityClassName, runtimeClassName, podLabels and podAnnotations.
coordinator:
  args: []

shards:
  count: 0  # with the coordinator's own, as in --shards. 0 is one for each worker at the install

workers:
  count: 1    # `helm upgrade` may change it while the job runs
  min: 1      # to wait for before the first step
  gpus: 1     # each. With 0, they use `cpus` CPU devices
  gpuResource: nvidia.com/gpu  # or a MIG profile, such as nvidia.com/mig-3g.40gb
  cpus: 1
  shmSize: 4Gi
  args: []    # such as [--loaders=4]

token:
  existingSecret: ""  # with the key `token`. Default: a random one, which `helm uninstall` keeps

tls:
  existingSecret: ""   # with tls.crt, tls.key and ca.crt. Default: TLS from the token
  serverName: gradsum  # a name in that certificate
  mutual: false        # workers then show the same certificate

networkPolicy:
  enabled: true
  # Who may read /metrics.
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# For the Prometheus Operator. Without it, the coordinator's pod has prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

# Set both to null where the cluster assigns them, as OpenShift does.
user: 1000
group: 1000
serviceAccountName: ""
# Failures that each pod may have. Evictions don't count.
retries: 3
# From SIGTERM to SIGKILL. A server needs it to write a checkpoint.
gracePeriodSeconds: 120
# How long workers and shards wait for the coordinator. Kubernetes delays a pod's replacement by up to
# 10 minutes once it has been evicted several times, and then it has yet to be scheduled.
connectTimeoutSeconds: 1200
# How long the coordinator stays after the end, for late workers and a last scrape.
lingerSeconds: 60
