"""Any card with an OpenCL 1.2 driver, through pyopencl."""
