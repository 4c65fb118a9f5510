# Run the stock `server` with this file, and spirals_worker as its worker.
task: spirals
args: {arms: 3, width: 64}
batch_size: 128
epochs: 10
optimizer: {name: adamw, lr: 1e-2}
schedule: cosine
