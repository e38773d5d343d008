description: Bottlenecks of odd widths around depthwise and grouped kernels, with hard-swish
input: [90, 122, 3]
classes: 61
blocks:
  unit:
    args: {channels: null, kernel: 1, stride: 1, groups: 1}
    layers:
      - {type: conv, channels: $channels, kernel: $kernel, stride: $stride, groups: $groups}
      - batch_norm
      - hard_swish
layers:
  - {type: unit, channels: 30, kernel: 3, stride: 2}
  - type: residual
    layers:
      - {type: unit, channels: 105}
      - {type: unit, channels: 105, kernel: 7, groups: 105}
      - {type: unit, channels: 30}
  - {type: unit, channels: 66, kernel: 3, stride: 2}
  - type: residual
    layers:
      - {type: unit, channels: 154}
      - {type: unit, channels: 154, kernel: 3, groups: 7}
      - {type: unit, channels: 66}
  - {type: max_pool, kernel: 2}
  - {type: unit, channels: 333}
  - global_avg_pool
  - {type: dense, units: classes}
