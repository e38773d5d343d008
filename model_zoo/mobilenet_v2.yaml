# The parameters have the names of timm's mobilenetv2_100.
description: MobileNetV2 (Sandler et al., 2018)
input: [224, 224, 3]
classes: 1000
blocks:
  inverted:
    args: {name: null, hidden: null, channels: null, stride: 1}
    layers:
      - {type: conv, name: $name.conv_pw, channels: $hidden, kernel: 1}
      - {type: batch_norm, name: $name.bn1}
      - relu6
      - {type: conv, name: $name.conv_dw, channels: $hidden, groups: $hidden, stride: $stride}
      - {type: batch_norm, name: $name.bn2}
      - relu6
      - {type: conv, name: $name.conv_pwl, channels: $channels, kernel: 1}
      - {type: batch_norm, name: $name.bn3}
  inverted_residual:
    args: {name: null, hidden: null, channels: null}
    layers:
      - {type: residual, layers: [{type: inverted, name: $name, hidden: $hidden, channels: $channels}]}
  stage:  # a block is six times as wide inside as its input: `entry` for the first, then `hidden`
    args: {name: null, entry: null, hidden: null, channels: null, depth: null, stride: 2}
    layers:
      - type: inverted_residual
        name: $name.$i
        hidden: $hidden
        channels: $channels
        repeat: $depth
        first: {type: inverted, hidden: $entry, stride: $stride}
layers:
  - {type: conv, name: conv_stem, channels: 32, stride: 2}
  - {type: batch_norm, name: bn1}
  - relu6
  - {type: conv, name: blocks.0.0.conv_dw, channels: 32, groups: 32}
  - {type: batch_norm, name: blocks.0.0.bn1}
  - relu6
  - {type: conv, name: blocks.0.0.conv_pw, channels: 16, kernel: 1}
  - {type: batch_norm, name: blocks.0.0.bn2}
  - {type: stage, name: blocks.1, entry: 96, hidden: 144, channels: 24, depth: 2}
  - {type: stage, name: blocks.2, entry: 144, hidden: 192, channels: 32, depth: 3}
  - {type: stage, name: blocks.3, entry: 192, hidden: 384, channels: 64, depth: 4}
  - {type: stage, name: blocks.4, entry: 384, hidden: 576, channels: 96, depth: 3, stride: 1}
  - {type: stage, name: blocks.5, entry: 576, hidden: 960, channels: 160, depth: 3}
  - {type: inverted, name: blocks.6.0, hidden: 960, channels: 320}
  - {type: conv, name: conv_head, channels: 1280, kernel: 1}
  - {type: batch_norm, name: bn2}
  - relu6
  - global_avg_pool
  - {type: dense, name: classifier, units: classes}
