# Padded, so that it gives scores for every pixel of its input.
description: U-Net (Ronneberger et al., 2015)
input: [256, 256, 1]
classes: 2
blocks:
  twice:
    args: {name: null, channels: null}
    layers:
      - {type: conv, name: $name.conv1, channels: $channels, init: kaiming_normal}
      - relu
      - {type: conv, name: $name.conv2, channels: $channels, init: kaiming_normal}
      - {type: relu, name: $name}
  down:
    args: {level: null, channels: null}
    layers: [{type: twice, name: down$level, channels: $channels}, max_pool]
  up:
    args: {level: null, channels: null}
    layers:
      - {type: conv_transpose, name: up$level.enlarge, channels: $channels, kernel: 2, stride: 2}
      - {type: concat, from: [down$level, up$level.enlarge]}
      - {type: twice, name: up$level, channels: $channels}
layers:
  - {type: down, level: 1, channels: 64}
  - {type: down, level: 2, channels: 128}
  - {type: down, level: 3, channels: 256}
  - {type: down, level: 4, channels: 512}
  - {type: twice, name: bottom, channels: 1024}
  - {type: up, level: 4, channels: 512}
  - {type: up, level: 3, channels: 256}
  - {type: up, level: 2, channels: 128}
  - {type: up, level: 1, channels: 64}
  - {type: conv, name: head, channels: classes, kernel: 1}
