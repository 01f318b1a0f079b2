"""What sets the kinds of machine apart. Lowering asks what one can do, and never which it is."""

from __future__ import annotations

from dataclasses import dataclass

from fuser_dsl.ir.schedule import BLOCK, GRID, ParallelType


@dataclass(frozen=True)
class Platform:
    hardware: tuple[ParallelType, ...]  # the other bindings are loops that one thread runs
    # Lanes are a vector register: an access of any width may be masked, and need not be aligned.
    # Otherwise lanes are scalars, which only an aligned access with one condition moves together.
    has_vector_registers: bool
    has_asynchronous_copies: bool
    # Bulk copies and matrix instructions are emitted or refused. Otherwise their loops just run.
    has_engines: bool
    has_streaming_stores: bool
    has_last_block: bool  # the last block of a launch to arrive can run a further phase
    divides_with_a_branch: bool  # which a zero takes, so that dividing masked values is slow
    has_static_storage: bool  # local and shared buffers have constant sizes, and share a budget
    roomy_local_bytes: int  # a tensor that needs more goes to global memory, unless told otherwise
    most_local_bytes: int
    language: str  # of `Kernel.code`, as Pygments calls it

    @property
    def has_threads(self) -> bool:
        """Whether a block has more than one."""
        return BLOCK[0] in self.hardware


PLATFORMS = {
    "cpu": Platform(
        hardware=GRID,
        has_vector_registers=True,
        has_asynchronous_copies=False,
        has_engines=False,
        has_streaming_stores=True,
        has_last_block=False,
        divides_with_a_branch=False,
        has_static_storage=False,
        roomy_local_bytes=16 * 2**20,
        most_local_bytes=2**28,
        language="gas",
    ),
    "cuda": Platform(
        hardware=GRID + BLOCK,
        has_vector_registers=False,
        has_asynchronous_copies=True,
        has_engines=True,
        has_streaming_stores=False,
        has_last_block=True,
        divides_with_a_branch=True,
        has_static_storage=True,
        roomy_local_bytes=2048,
        most_local_bytes=64 * 1024,
        language="cuda",
    ),
}
