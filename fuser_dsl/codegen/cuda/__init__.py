"""Code generation for NVIDIA GPUs, through NVRTC."""
