# Relative paths refer to /job
task: "ratings"
args:
  gate: "."
batch_size: 8
steps: 5
seed: 7
shuffle: false
drop_last: false
optimizer:
  name: sgd
  lr: 0.25
  momentum: 0.0
  dampening: 0.0
  weight_decay: 0.0
  nesterov: false
  maximize: false
  groups: []
schedule:
  name: constant
  warmup_steps: 0
clip_grad_norm: 0.0
group_size: null
precision: fp32
wire: fp32
init: null
checkpoint:
  every_steps: 0
  every_minutes: 10.0
  keep: 1
  best: null
deterministic: true
consistency:
  mode: async
  max_staleness: 0
