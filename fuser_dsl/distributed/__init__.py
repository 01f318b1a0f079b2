"""Distributes one fusion over devices and streams.

shardings     how a tensor is divided
declarations  what the schedule says of that
access        how a division of a stage's work divides its operands
propagation   a sharding for every stage
routes        the moves that turn one sharding into another
graph         the whole computation, with those moves in it
local         one process's share of that graph, as ordinary math (with `drafts` and `wire`)
planner       the host program for that math
communication the collectives and messages that such a program begins
"""
