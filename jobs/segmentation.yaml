# A class for each pixel, by a small U-Net.
device: cpu
data:
  train: data/shapes.npz
  label: mask
  augment: [flip, {type: crop, padding: 2}]
model:
  blocks:
    unit: {args: {channels: null}, layers: [{type: conv, channels: $channels}, batch_norm]}
  layers:
    - {type: unit, channels: 16}
    - {type: relu, name: fine}
    - max_pool
    - {type: unit, channels: 32}
    - relu
    - max_pool
    - {type: unit, channels: 32}
    - relu
    - {type: unit, channels: 32}
    - relu
    - {type: conv_transpose, name: coarse, channels: 16, kernel: 4, stride: 4}
    - {type: concat, from: [fine, coarse]}
    - {type: unit, channels: 16}
    - relu
    - {type: conv, channels: classes, kernel: 1}
task: {type: segmentation, classes: [background, disc, square, triangle]}
loss: {type: dice, cross_entropy: 1}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 12, batch_size: 16}
