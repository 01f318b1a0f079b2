"""Runs a CUDA program on the CPU, one generator for each thread, and reports what it does wrong.

Blocks run one after another, and the threads of a block run in turn from one barrier to the next.
Races are found from who touched each element and when, so they show whatever that order is.
Floats are computed in float64, and rounded only by casts and in the outputs.
"""

from support.simulator.machine import run, simulate
from support.simulator.values import SimulationError

__all__ = ["SimulationError", "run", "simulate"]
