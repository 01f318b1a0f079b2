"""Fixtures for the tests of products and attention."""

import pytest
from support import emulator
from support.engines import SMALL

from fuser_dsl.pytorch.fusions import Fusion
from fuser_dsl.runtime.executor import recording


@pytest.fixture
def emulated(monkeypatch):
    """Plans each fusion for a GPU, and runs it in the emulator. It lists the schedulers."""
    launched = []

    def call(self, *inputs):
        program = self.runner.program(inputs, SMALL)
        assert "library" not in str(program)
        launched.extend(launch.choice.scheduler for launch in program.launches)
        return emulator.function_of(program)(self.device, *inputs)

    monkeypatch.setattr(Fusion, "__call__", call)
    with recording():  # so that no call takes a shortcut
        yield launched
