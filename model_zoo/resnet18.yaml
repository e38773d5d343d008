# The parameters have timm's and torchvision's names.
description: ResNet-18 (He et al., 2015)
input: [224, 224, 3]
classes: 1000
blocks:
  stem:
    layers:
      - {type: conv, name: conv1, channels: 64, kernel: 7, stride: 2}
      - {type: batch_norm, name: bn1}
      - relu
      - {type: max_pool, kernel: 3, stride: 2, padding: 1}
  basic:
    args: {name: null, channels: null, stride: 1, shortcut: []}
    layers:
      - type: residual
        name: $name
        layers:
          - {type: conv, name: $name.conv1, channels: $channels, stride: $stride}
          - {type: batch_norm, name: $name.bn1}
          - relu
          - {type: conv, name: $name.conv2, channels: $channels}
          - {type: batch_norm, name: $name.bn2}
        shortcut: $shortcut
      - relu
  stage:  # halves the size
    args: {name: null, channels: null, depth: null}
    layers:
      - type: basic
        name: $name.$i
        channels: $channels
        repeat: $depth
        first:
          stride: 2
          shortcut:
            - {type: conv, name: $name.0.downsample.0, channels: $channels, kernel: 1, stride: 2}
            - {type: batch_norm, name: $name.0.downsample.1}
layers:
  - stem
  - {type: basic, name: layer1.$i, channels: 64, repeat: 2}
  - {type: stage, name: layer2, channels: 128, depth: 2}
  - {type: stage, name: layer3, channels: 256, depth: 2}
  - {type: stage, name: layer4, channels: 512, depth: 2}
  - global_avg_pool
  - {type: dense, name: fc, units: classes}
