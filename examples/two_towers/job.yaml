# gradsum train examples/two_towers/job.yaml --out runs/two_towers --cpus 2
# With --max-samples 128, the same batch of 1,024 needs only the activations of 128.
task: two_towers.py:TwoTowers
batch_size: 1024
epochs: 3
optimizer: {name: adamw, lr: 3e-3}
schedule: cosine
