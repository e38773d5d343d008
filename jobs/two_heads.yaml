# Two outputs from one body. They say which kinds of shape are in a picture, and how many pixels they cover.
device: cpu
data:
  train: data/shapes.npz
  augment: [flip, {type: flip, direction: vertical}]
model:
  blocks:
    unit: {args: {channels: null}, layers: [{type: conv, channels: $channels}, batch_norm, relu]}
  layers:
    - {type: unit, channels: 16}
    - max_pool
    - {type: unit, channels: 32, repeat: 2}
    - max_pool
    - {type: unit, channels: 32}
    - {type: global_avg_pool, name: features}
    - {type: dense, name: kinds, units: classes}
    - {type: dense, name: area, from: features, units: 1}
outputs:
  kinds: {task: multi_label, label: kinds}
  area: {loss: huber, label: area, weight: 0.5}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 15, batch_size: 32}
