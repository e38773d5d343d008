# Several labels for a picture: which kinds of shape are in it. Any number of them may be.
device: cpu
data:
  train: data/shapes.npz
  label: kinds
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
    - global_avg_pool
    - {type: dense, units: classes}
task: multi_label
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 15, batch_size: 32}
