# A network small enough to train on all of Fashion-MNIST in each parallel mode.
data: {train: fashion-mnist}
model:
  layers:
    - {type: conv, channels: 8}
    - batch_norm
    - relu
    - max_pool
    - {type: conv, channels: 16}
    - batch_norm
    - relu
    - max_pool
    - {type: dense, units: classes}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: linear, warmup: 0.3}
train: {epochs: 3, batch_size: 128}
