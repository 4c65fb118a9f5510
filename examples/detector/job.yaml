# gradsum train examples/detector/job.yaml --out runs/detector --cpus 2
task: detector.py:Detector
args: {width: 24, train_size: 2048, eval_size: 200}
batch_size: 32
epochs: 4
optimizer: {name: adamw, lr: 1e-2}
schedule: {name: cosine, warmup_steps: 10}
