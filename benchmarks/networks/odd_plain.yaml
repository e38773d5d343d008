description: A plain network whose widths, sizes and kernels fit no vector or tile
input: [75, 93, 3]
classes: 37
layers:
  - {type: conv, channels: 27, kernel: 5}
  - relu
  - max_pool
  - {type: conv, channels: 45, kernel: [3, 5]}
  - batch_norm
  - relu
  - {type: conv, channels: 70, stride: 2}
  - batch_norm
  - leaky_relu
  - {type: conv, channels: 70, dilation: 2}
  - batch_norm
  - relu
  - {type: avg_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 110, padding: 0}
  - relu
  - {type: dense, units: 150}
  - relu
  - {type: dense, units: classes}
