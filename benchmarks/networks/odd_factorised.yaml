description: Residual blocks of one-row and one-column kernels, with group norms and GELU
input: [71, 109, 4]
classes: 13
blocks:
  factorised:
    args: {channels: null, length: 3}
    layers:
      - type: residual
        layers:
          - {type: conv, channels: $channels, kernel: [1, $length]}
          - gelu
          - {type: conv, channels: $channels, kernel: [$length, 1]}
          - {type: group_norm, groups: 3}
      - relu
layers:
  - {type: conv, channels: 39, kernel: 3, stride: 2}
  - {type: group_norm, groups: 3}
  - relu
  - {type: factorised, channels: 39, length: 5}
  - {type: conv, channels: 75, kernel: 3, stride: 2}
  - batch_norm
  - relu
  - {type: factorised, channels: 75, length: 7}
  - {type: factorised, channels: 75}
  - {type: conv, channels: 141, kernel: 3, stride: 2}
  - batch_norm
  - relu
  - {type: factorised, channels: 141}
  - global_avg_pool
  - {type: dense, units: classes}
