# All of Fashion-MNIST, downloaded on first use and validated on its 10,000 test images.
data:
  train: fashion-mnist
model:
  layers:
    - {type: conv, channels: 16}
    - batch_norm
    - relu
    - max_pool
    - {type: conv, channels: 48}
    - batch_norm
    - relu
    - {type: conv, channels: 48}
    - batch_norm
    - relu
    - max_pool
    - {type: conv, channels: 96}
    - batch_norm
    - relu
    - {type: conv, channels: 96}
    - batch_norm
    - relu
    - {type: dense, units: classes}
loss: {type: cross_entropy, smoothing: 0.1}
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.05}
schedule: {type: linear, warmup: 0.3}
train: {epochs: 3, batch_size: 128}
