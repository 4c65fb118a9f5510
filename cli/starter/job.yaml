task: task.py:Spirals
args: {width: 64}
batch_size: 128   # the global batch, on any number of devices
epochs: 10
optimizer: {name: adamw, lr: 0.01}
schedule: {name: cosine, warmup_steps: 20}
checkpoint: {every_steps: 100}
