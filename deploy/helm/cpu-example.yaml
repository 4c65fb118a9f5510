# A whole job that needs no GPU, code volume or data:
#   helm install line deploy/helm/gradsum --values deploy/helm/cpu-example.yaml --set image=IMAGE

job: |
  task: line.py:Line
  batch_size: 64
  epochs: 5
  optimizer: {name: sgd, lr: 0.05}

code:
  files:
    line.py: |
      import torch
      import gradsum

      class Line(gradsum.Task):
          def model(self):
              return torch.nn.Linear(1, 1)

          def dataset(self, split):
              x = torch.linspace(-1, 1, 4096 if split == "train" else 100)[:, None]
              return torch.utils.data.TensorDataset(x, 3 * x + 2)

          def step(self, model, batch):
              x, y = batch
              return (model(x) - y) ** 2

out:
  size: 1Gi

coordinator:
  resources: {requests: {cpu: 250m, memory: 512Mi}}

shards:
  count: 2
  resources: {requests: {cpu: 250m, memory: 512Mi}}

workers:
  count: 2
  min: 2
  gpus: 0
  cpus: 1
  shmSize: 256Mi
  args: [--threads=1]
  resources: {requests: {cpu: 500m, memory: 1Gi}}
