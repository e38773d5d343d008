description: Inverted bottlenecks with 5x5 depthwise kernels, SiLU and odd widths
input: [150, 110, 3]
classes: 101
blocks:
  bottleneck:
    args: {wide: null, channels: null, kernel: 5, stride: 1}
    layers:
      - {type: conv, channels: $wide, kernel: 1}
      - batch_norm
      - silu
      - {type: conv, channels: $wide, groups: $wide, kernel: $kernel, stride: $stride}
      - batch_norm
      - silu
      - {type: conv, channels: $channels, kernel: 1}
      - batch_norm
layers:
  - {type: conv, channels: 20, stride: 2}
  - batch_norm
  - silu
  - {type: bottleneck, wide: 60, channels: 28, kernel: 3, stride: 2}
  - {type: residual, layers: [{type: bottleneck, wide: 84, channels: 28}]}
  - {type: bottleneck, wide: 140, channels: 44, stride: 2}
  - {type: residual, layers: [{type: bottleneck, wide: 220, channels: 44}], repeat: 2}
  - {type: bottleneck, wide: 220, channels: 90, stride: 2}
  - {type: conv, channels: 500, kernel: 1}
  - batch_norm
  - silu
  - global_avg_pool
  - {type: dense, units: classes}
