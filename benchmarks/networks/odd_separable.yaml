description: Separable convolutions of odd widths with SiLU, between average pools
input: [101, 77, 1]
classes: 17
blocks:
  separable:
    args: {inputs: null, channels: null, kernel: 3}
    layers:
      - {type: conv, channels: $inputs, kernel: $kernel, groups: $inputs}
      - {type: conv, channels: $channels, kernel: 1}
      - batch_norm
      - silu
layers:
  - {type: conv, channels: 22, kernel: 3}
  - batch_norm
  - silu
  - {type: separable, inputs: 22, channels: 58}
  - {type: avg_pool, kernel: 2}
  - type: residual
    layers:
      - {type: separable, inputs: 58, channels: 87, kernel: 5}
      - {type: separable, inputs: 87, channels: 58}
  - {type: avg_pool, kernel: 2}
  - {type: separable, inputs: 58, channels: 174, kernel: 5}
  - {type: separable, inputs: 174, channels: 203}
  - global_avg_pool
  - {type: dense, units: classes}
