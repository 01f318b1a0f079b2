"""Exports a fusion as one shared library that needs only tvm-ffi, and loads such libraries."""
