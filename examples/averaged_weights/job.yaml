# gradsum train examples/averaged_weights/job.yaml --out runs/averaged --cpus 2
task: classifier.py:Classifier
args: {lr: 0.01, decay: 0.95}
batch_size: 64
steps: 3000
evaluation: {every_steps: 50}
early_stop: {min: loss, patience: 3}
