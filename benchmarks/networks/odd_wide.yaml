description: A plain network on a wide image of two channels, with even kernels and a stride of three
input: [47, 131, 2]
classes: 13
layers:
  - {type: conv, channels: 19, kernel: 4, padding: 1}
  - batch_norm
  - gelu
  - {type: conv, channels: 38, kernel: [5, 7], stride: [1, 3]}
  - batch_norm
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 75}
  - relu
  - {type: conv, channels: 75, kernel: 2, padding: 0}
  - batch_norm
  - tanh
  - avg_pool
  - {type: dense, units: 77}
  - relu
  - {type: dense, units: classes}
