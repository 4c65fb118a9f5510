# gradsum train examples/finetune_resnet/job.yaml --out runs/resnet --cpus 2 --loaders 1
task: finetune.py:Finetune
args:
  pretrained: resnet18.a1_in1k             # downloaded from huggingface.co on first use
  data: /usr/share/datasets/fashion-mnist  # or a folder with train/CLASS/ and val/CLASS/
  side: 64                                 # 224 suits photographs
  eval_size: 1000                          # null for every image
batch_size: 64
steps: 100
optimizer:
  name: adamw
  lr: 1e-3
  groups: [{match: "fc.*", lr: 5e-3}]      # the new layer has more to learn
schedule: {name: cosine, warmup_steps: 5}
