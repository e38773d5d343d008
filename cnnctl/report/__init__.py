"""A run as something to look at: report.html, TensorBoard events, and a picture of a batch."""
