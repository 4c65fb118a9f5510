# Fine-tunes a small language model with LoRA, on the paragraphs of this project's licence.
#   gradsum train examples/lora/job.yaml --out runs/lora --cpus 3
#   gradsum export runs/lora adapter --with-task --best
task: lora.py:Lora
batch_size: 9
steps: 12
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0}
schedule: linear
clip_grad_norm: 1.0
evaluation: {every_steps: 4}
checkpoint: {best: {min: loss}}
