# A box and a class for each object, by a small detector with one level.
device: cpu
data:
  train: data/shapes.npz
  label: boxes
  augment: [flip, {type: scale_jitter, scale: [0.8, 1.25]}]
model:
  blocks:
    unit:
      args: {channels: null, stride: 1}
      layers: [{type: conv, channels: $channels, stride: $stride}, batch_norm, relu]
  layers:
    - {type: unit, channels: 16}
    - {type: unit, channels: 32, stride: 2}
    - {type: unit, channels: 32, stride: 2}
    - {type: unit, channels: 32}
    - {type: conv, channels: 32}
    - batch_norm
    - {type: relu, name: features}
    # At first, each class has a score of 1% everywhere.
    - {type: conv, name: scores, channels: classes, kernel: 1, bias_init: {type: constant, value: -4.6}}
    - {type: conv, name: boxes, from: features, channels: 4, kernel: 1, init: {type: normal, std: 0.01}}
    - {type: detect, from: [scores, boxes], strides: [4]}
task: detection
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 20, batch_size: 16}
