"""What is built on comparisons: quantisation and bisecting."""
