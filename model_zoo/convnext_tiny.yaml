description: ConvNeXt-T (Liu et al., 2022), without stochastic depth
input: [224, 224, 3]
classes: 1000
blocks:
  norm:
    layers: [{type: layer_norm, eps: 1e-6}]
  filter:
    args: {channels: null, kernel: 1, stride: 1, padding: 0, groups: 1}
    layers:
      - type: conv
        channels: $channels
        kernel: $kernel
        stride: $stride
        padding: $padding
        groups: $groups
        init: {type: normal, std: 0.02}
        bias_init: constant
  unit:
    args: {channels: null, hidden: null}
    layers:
      - type: residual
        layers:
          - {type: filter, channels: $channels, kernel: 7, padding: 3, groups: $channels}
          - norm
          - {type: filter, channels: $hidden}
          - gelu
          - {type: filter, channels: $channels}
          - {type: scale, init: {type: constant, value: 1e-6}}
  stage:
    args: {channels: null, hidden: null, depth: null}
    layers:
      - norm
      - {type: filter, channels: $channels, kernel: 2, stride: 2}
      - {type: unit, channels: $channels, hidden: $hidden, repeat: $depth}
layers:
  - {type: filter, channels: 96, kernel: 4, stride: 4}
  - norm
  - {type: unit, channels: 96, hidden: 384, repeat: 3}
  - {type: stage, channels: 192, hidden: 768, depth: 3}
  - {type: stage, channels: 384, hidden: 1536, depth: 9}
  - {type: stage, channels: 768, hidden: 3072, depth: 3}
  - global_avg_pool
  - norm
  - {type: dense, units: classes, init: {type: normal, std: 0.02}, bias_init: constant}
