# Relative paths refer to /job
task: "stored_frozen.py:Frozen"
args: {}
batch_size: 4
epochs: 1
seed: 0
shuffle: false
drop_last: false
optimizer:
  name: sgd
  lr: 0.05
  momentum: 0.9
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
  keep: 3
  best: null
deterministic: false
verify: true
step_timeout_minutes: 30.0
max_skipped: 5
consistency:
  mode: sync
