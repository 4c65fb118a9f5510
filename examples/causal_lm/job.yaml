# gradsum train examples/causal_lm/job.yaml --out runs/causal_lm --cpus 2
task: causal_lm.py:CausalLm
args:
  pretrained: distilbert/distilgpt2  # downloaded from huggingface.co on first use
  text: ../../LICENSE                # any UTF-8 file with blank lines between its paragraphs
  max_tokens: 64
batch_size: 8
epochs: 2
optimizer:
  name: adamw
  lr: 5e-5
  groups:
    - {match: "*.bias", weight_decay: 0}
    - {match: "*.ln_*", weight_decay: 0}
schedule: {name: linear, warmup_steps: 2}
clip_grad_norm: 1.0
