# Two inputs: whether two pictures show the same kind of shape. Two towers share all their weights.
device: cpu
data:
  train: data/pairs.npz
  inputs: {left: left, right: right}
  label: same
  augment: [flip, {type: flip, direction: vertical}]
model:
  layers:
    - {type: conv, name: first, from: left, channels: 16}
    - {type: group_norm, name: norm, groups: 4}
    - relu
    - max_pool
    - {type: conv, name: second, channels: 32}
    - relu
    - {type: conv, name: third, channels: 32}
    - relu
    - global_avg_pool
    - {type: dense, name: embedding, units: 8}

    - {type: conv, share: first, from: right, channels: 16}
    - {type: group_norm, share: norm, groups: 4}
    - relu
    - max_pool
    - {type: conv, share: second, channels: 32}
    - relu
    - {type: conv, share: third, channels: 32}
    - relu
    - global_avg_pool
    - {type: dense, name: other, share: embedding, units: 8}

    - {type: distance, from: [embedding, other]}
loss: contrastive
optimizer: {type: muon, lr: 0.02}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 12, batch_size: 32}
