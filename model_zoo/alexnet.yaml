description: AlexNet in one column (Krizhevsky, 2014)
input: [224, 224, 3]
classes: 1000
layers:
  - {type: conv, channels: 64, kernel: 11, stride: 4, padding: 2}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 192, kernel: 5}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - {type: conv, channels: 384}
  - relu
  - {type: conv, channels: 256}
  - relu
  - {type: conv, channels: 256}
  - relu
  - {type: max_pool, kernel: 3, stride: 2}
  - dropout
  - {type: dense, units: 4096}
  - relu
  - dropout
  - {type: dense, units: 4096}
  - relu
  - {type: dense, units: classes}
