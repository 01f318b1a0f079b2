"""What the tests share: the simulator of CUDA programs, and random schedules."""
