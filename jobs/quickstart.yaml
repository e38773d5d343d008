# A small network on the 6,000 Fashion-MNIST images that come with cnnctl.
device: cpu
data:
  train: data/fashion_mnist_6k.npz   # a tenth is held out for validation
  augment: [flip]
model:
  layers:
    - {type: conv, channels: 16}
    - batch_norm
    - relu
    - max_pool
    - {type: conv, channels: 32}
    - batch_norm
    - relu
    - {type: conv, channels: 32}
    - batch_norm
    - relu
    - max_pool
    - {type: conv, channels: 64}
    - batch_norm
    - relu
    - {type: dropout, rate: 0.3}
    - {type: dense, units: classes}
loss: {type: cross_entropy, smoothing: 0.05}
optimizer: {type: adamw, lr: 4e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 6, batch_size: 64}
