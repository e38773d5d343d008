# The parameters have timm's and torchvision's names.
extends: resnet18.yaml
description: ResNet-34 (He et al., 2015)
layers:
  - stem
  - {type: basic, name: layer1.$i, channels: 64, repeat: 3}
  - {type: stage, name: layer2, channels: 128, depth: 4}
  - {type: stage, name: layer3, channels: 256, depth: 6}
  - {type: stage, name: layer4, channels: 512, depth: 3}
  - global_avg_pool
  - {type: dense, name: fc, units: classes}
