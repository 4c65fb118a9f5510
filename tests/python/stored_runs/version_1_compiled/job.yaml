# Relative paths refer to /job
task: "stored.py:Stored"
args:
  compiled: true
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
  groups:
    - match: "_orig_mod.head.*"
      lr: 0.05
      momentum: 0.9
      dampening: 0.0
      weight_decay: 0.0
      nesterov: false
      maximize: false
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
consistency:
  mode: sync
