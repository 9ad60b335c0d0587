"""Measuring tensors on an NVIDIA GPU, with the driver and the NVRTC that the program already has."""
