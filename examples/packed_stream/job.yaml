# gradsum train examples/packed_stream/job.yaml --out runs/packed_stream --cpus 2
task: packed_stream.py:Pretraining
args:
  train: ../../docs/*.md   # any text files, at least as many as there are stream_shards
  eval: ../../README.md
batch_size: 32
stream_shards: 4           # each device opens only the files of its own shards
steps: 300
evaluation: {every_steps: 100}
optimizer: {name: adamw, lr: 3e-3}
schedule: {name: cosine, warmup_steps: 20}
clip_grad_norm: 1.0
