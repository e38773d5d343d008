"""Train convolutional networks from a YAML job file."""
