"""Plans a fusion as kernels and library calls, compiles them once and runs them."""
