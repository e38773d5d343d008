# The stride is on the 3x3. The parameters have timm's and torchvision's names.
extends: resnet18.yaml  # for the stem
description: ResNet-50 (He et al., 2015)
blocks:
  gate: {args: {name: null, width: null, channels: null}, layers: []}  # se_resnet50 fills it in
  bottleneck:
    args: {name: null, width: null, channels: null, squeeze: null, stride: 1, shortcut: []}
    layers:
      - type: residual
        name: $name
        layers:
          - {type: conv, name: $name.conv1, channels: $width, kernel: 1}
          - {type: batch_norm, name: $name.bn1}
          - relu
          - {type: conv, name: $name.conv2, channels: $width, stride: $stride}
          - {type: batch_norm, name: $name.bn2}
          - relu
          - {type: conv, name: $name.conv3, channels: $channels, kernel: 1}
          - {type: batch_norm, name: $name.bn3}
          - {type: gate, name: $name, width: $squeeze, channels: $channels}
        shortcut: $shortcut
      - relu
  stage:
    args: {name: null, width: null, channels: null, depth: null, stride: 2, squeeze: 0}
    layers:
      - type: bottleneck
        name: $name.$i
        width: $width
        channels: $channels
        squeeze: $squeeze
        repeat: $depth
        first:
          stride: $stride
          shortcut:
            - {type: conv, name: $name.0.downsample.0, channels: $channels, kernel: 1, stride: $stride}
            - {type: batch_norm, name: $name.0.downsample.1}
layers:
  - stem
  - {type: stage, name: layer1, width: 64, channels: 256, depth: 3, stride: 1}
  - {type: stage, name: layer2, width: 128, channels: 512, depth: 4}
  - {type: stage, name: layer3, width: 256, channels: 1024, depth: 6}
  - {type: stage, name: layer4, width: 512, channels: 2048, depth: 3}
  - global_avg_pool
  - {type: dense, name: fc, units: classes}
