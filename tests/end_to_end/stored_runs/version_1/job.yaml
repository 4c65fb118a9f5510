# Relative paths refer to /job
task: "tagger"
args:
  eval_samples: 31
  gate: "."
  samples: 37
batch_size: 12
epochs: 1
seed: 7
shuffle: false
drop_last: false
optimizer:
  name: adamw
  lr: 0.02
  betas: [0.9, 0.999]
  eps: 1.0e-05
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  groups: []
schedule:
  name: constant
  warmup_steps: 0
clip_grad_norm: 0.0
group_size: null
precision: fp32
init: null
checkpoint:
  every_steps: 0
  every_minutes: 10.0
  keep: 1
  best: {max: "accuracy"}
deterministic: false
