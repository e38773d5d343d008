description: A plain stack of odd widths with biases, overlapping pools and a large dense head
input: [67, 93, 2]
classes: 29
layers:
  - {type: conv, channels: 19, kernel: 7}
  - leaky_relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 45, kernel: 5}
  - batch_norm
  - leaky_relu
  - {type: conv, channels: 71, kernel: 3}
  - leaky_relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 118, kernel: 3}
  - batch_norm
  - leaky_relu
  - {type: conv, channels: 83, kernel: 3}
  - leaky_relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: dense, units: 211}
  - leaky_relu
  - {type: dense, units: classes}
