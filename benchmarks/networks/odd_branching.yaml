description: Branches of odd widths that are concatenated, one of them dilated
input: [83, 59, 3]
classes: 23
blocks:
  unit:
    args: {name: null, channels: null, kernel: 3, stride: 1}
    layers:
      - {type: conv, channels: $channels, kernel: $kernel, stride: $stride}
      - batch_norm
      - {type: relu, name: $name}
layers:
  - {type: unit, name: stem, channels: 26, kernel: 5, stride: 2}
  - {type: unit, name: left, channels: 35}
  - {type: conv, from: stem, channels: 14, dilation: 3}
  - {type: relu, name: right}
  - {type: concat, from: [stem, left, right]}
  - {type: unit, name: middle, channels: 54, stride: 2}
  - {type: unit, name: more, channels: 41, kernel: 5}
  - {type: concat, from: [middle, more]}
  - {type: unit, name: last, channels: 130, kernel: 1}
  - global_avg_pool
  - {type: dense, units: classes}
