"""The CPU's convolution kernels.

A kernel works on one block of pixels at a time, which is small enough to stay in the cache:

    NHWC tensor --prologue--> source tile --compute--> result tile --epilogue--> NHWC tensor

The prologue copies the block into a scratch tile. On the way it evaluates the formula that was fused into the
operand, such as a batch norm and a ReLU, and it adds the zero padding. So the computation has no edges to
check. The epilogue runs the map that was fused after the convolution, such as a bias and the sums for the
next batch norm. Algorithms differ only in `compute`, so they can all fuse the same maps.

These words have one meaning throughout the package:

    source     The feature map that the window slides over. It is x, or dy for the data gradient.
    result     The feature map on the other side. It is y, or dx for the data gradient. For the filter
               gradient it is dy, which is read through a second prologue.
    tap        One position (row, column) in the filter.
    cell       One position of the sliding window. It usually produces one result pixel; see `ConvAxis`.
               For Winograd's algorithm it is a whole Winograd tile.
    block      A box of cells (images, rows, columns) that is computed at once.
    partition  A run of consecutive blocks. A chunk is one partition for one range of channels.
    panel      As many result channels as the GEMM's microkernel computes at once.

`template` has what all kernels share, and `feature_map_pass` and `filter_gradient_pass` have the outer loops.
The algorithms are in `direct`, `im2col` and `winograd`. `depthwise` has its own loops, row by row.
"""
