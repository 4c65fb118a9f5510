# gradsum train examples/recommender/job.yaml --out runs/recommender --workers 2 --shards 2
task: recommender.py:Recommender
args: {users: 1000, items: 500, width: 16, train_size: 100000, eval_size: 5000}
batch_size: 512
epochs: 3
optimizer:
  name: adamw
  lr: 1e-3
  groups: [{match: "*_table.weight", name: sparse_adam, lr: 0.03}]
schedule: cosine
