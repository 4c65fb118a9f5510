# Relative paths refer to /job
task: "stored_recipe.py:Recipe"
args: {}
batch_size: 4
epochs: 1
seed: 0
shuffle: false
drop_last: false
optimizer: null
update: auto
schedule:
  name: constant
  warmup_steps: 0
clip_grad_norm: 0.0
group_size: null
precision: fp32
wire: fp32
init: null
evaluation: null
early_stop: null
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
