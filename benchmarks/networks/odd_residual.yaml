description: Residual blocks with odd widths, grouped and one-sided kernels, on a grey image
input: [101, 67, 1]
classes: 5
blocks:
  unit:
    args: {channels: null, kernel: 3, stride: 1, groups: 1}
    layers:
      - {type: conv, channels: $channels, kernel: $kernel, stride: $stride, groups: $groups}
      - batch_norm
      - relu
layers:
  - {type: unit, channels: 22, kernel: 7, stride: 2}
  - {type: residual, layers: [{type: unit, channels: 22}, {type: unit, channels: 22}], repeat: 2}
  - {type: unit, channels: 60, stride: 2}
  - {type: residual, layers: [{type: unit, channels: 60, groups: 3}, {type: unit, channels: 60}], repeat: 2}
  - {type: unit, channels: 100, kernel: 5, stride: 2}
  - type: residual
    layers: [{type: unit, channels: 100, kernel: [1, 7]}, {type: unit, channels: 100, kernel: [7, 1]}]
  - global_avg_pool
  - {type: dense, units: classes}
