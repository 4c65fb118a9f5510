# gradsum train examples/gan/job.yaml --out runs/gan --cpus 2
task: gan.py:Gan
args: {width: 64}
batch_size: 64
steps: 2000
evaluation: {every_steps: 500}
