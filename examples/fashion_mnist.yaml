# A multilayer perceptron on Fashion-MNIST. The keys are in docs/job-file.md.
task: classify
args:
  model: mlp
  data: /usr/share/datasets/fashion-mnist  # from the dataset-fashion-mnist package
batch_size: 128
epochs: 10
optimizer:
  name: adamw
  lr: 1e-3
schedule: cosine
