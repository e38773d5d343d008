description: Depthwise kernels of 21x21 between 1x1 convolutions
input: [152, 152, 3]
classes: 11
layers:
  - {type: conv, channels: 72, kernel: 4, stride: 4, padding: 0}
  - type: residual
    repeat: 2
    layers: [batch_norm, {type: conv, channels: 72, kernel: 21, groups: 72}, relu, {type: conv, channels: 72, kernel: 1}]
  - global_avg_pool
  - {type: dense, units: classes}
