# A convolutional network on Fashion-MNIST. The keys are in docs/job-file.md.
task: classify
args:
  model: cnn
  data: /usr/share/datasets/fashion-mnist  # from the dataset-fashion-mnist package
batch_size: 128
epochs: 5
optimizer:
  name: adamw
  lr: 3e-3
schedule: {name: cosine, warmup_steps: 200}
