extends: resnet50.yaml
description: ResNet-50 with squeeze-and-excitation (Hu et al., 2017)
blocks:
  gate:
    args: {name: null, width: null, channels: null}
    layers:
      - global_avg_pool
      - {type: conv, name: $name.se.fc1, channels: $width, kernel: 1}
      - relu
      - {type: conv, name: $name.se.fc2, channels: $channels, kernel: 1}
      - {type: sigmoid, name: $name.se.gate}
      - {type: multiply, from: [$name.bn3, $name.se.gate]}
layers:
  - stem
  - {type: stage, name: layer1, width: 64, channels: 256, squeeze: 16, depth: 3, stride: 1}
  - {type: stage, name: layer2, width: 128, channels: 512, squeeze: 32, depth: 4}
  - {type: stage, name: layer3, width: 256, channels: 1024, squeeze: 64, depth: 6}
  - {type: stage, name: layer4, width: 512, channels: 2048, squeeze: 128, depth: 3}
  - global_avg_pool
  - {type: dense, name: fc, units: classes}
