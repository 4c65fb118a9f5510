apiVersion: v2
name: gradsum
description: One gradsum training job, with its coordinator, shards and workers
type: application
version: 0.1.0
# Job's successPolicy is on by default from there.
kubeVersion: ">=1.31.0-0"
