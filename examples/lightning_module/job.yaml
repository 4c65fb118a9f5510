# gradsum train examples/lightning_module/job.yaml --out runs/waves --cpus 2
task: autoencoder.py:Waves
args: {width: 32, lr: 0.02}
batch_size: 64
epochs: 3
checkpoint: {best: {max: explained}}
