"""Tuning on a real Ray cluster of two nodes, which the test starts on the loopback interface."""

import os
import sys

import pytest
import torch
from tuner_support import CRASHES, IS_KILLED_ONCE, plus_one, tiled

from fuser_dsl import InputError, tuning


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for loopback only
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    utilities = pytest.importorskip("ray.cluster_utils")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and usage reports off, this server asks clouds' metadata addresses.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    cluster = utilities.Cluster()
    try:
        for _ in range(2):
            cluster.add_node(
                num_cpus=1,
                include_dashboard=False,
                node_ip_address="127.0.0.1",
                object_store_memory=100 * 2**20,
            )
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_losing_a_worker_or_a_node_loses_no_result(cluster, store):
    def lose_a_node(trial):
        if len(cluster.worker_nodes) and trial.params["tile"] != 2:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    tiles = (2, 4, 8, 16, IS_KILLED_ONCE, CRASHES)
    options = {"schedule": tiled(*tiles), "trials": 9, "on_trial": lose_a_node}
    result = tuning.tune(plus_one(), [torch.randn(4096)], ray=cluster.address, **options)
    assert not cluster.worker_nodes
    assert (store.path.parent / "killed").exists()
    timed = {trial.params["tile"]: trial.seconds is not None for trial in result.trials}
    assert timed == {tile: tile != CRASHES for tile in tiles}
    assert len(store.winners()) == 1


@pytest.mark.parametrize("address", ["", "local"])
def test_tune_never_starts_a_cluster(address):
    with pytest.raises(InputError, match="address of a running cluster"):
        tuning.tune(plus_one(), [torch.randn(8)], ray=address)
