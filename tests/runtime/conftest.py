import pytest

from fuser_dsl import FusionDefinition, testing


@pytest.fixture
def cache():
    with testing.isolated_cache() as directory:
        yield directory


@pytest.fixture
def define():
    """Makes a definition of a function, with symbolic sizes, for tensors like the given ones."""

    def define(function, *args):
        with FusionDefinition() as fd:
            inputs = [
                fd.define_tensor([-1] * x.ndim, dtype=x.dtype).named(name)
                for x, name in zip(args, "xyzw", strict=False)
            ]
            outputs = function(*inputs)
            for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
                fd.add_output(output)
        return fd

    return define
