"""Real processes, over gloo."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.pages import ROOT

HERE = Path(__file__).parent
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def environment(**more):
    paths = [str(ROOT), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)} | more


def torchrun(processes, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    done = subprocess.run(
        [*launcher, *options, *command], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[:6000]
    return done.stdout


@pytest.mark.parametrize(
    ("processes", "seeds"), [(2, 10), (4, 4), pytest.param(4, 1000, marks=pytest.mark.slow)]
)
def test_sharded_fusions_equal_one_device(processes, seeds):
    output = torchrun(processes, HERE / "cases.py", str(seeds))
    assert sorted(re.findall(r"rank (\d) passed", output)) == list(map(str, range(processes)))


ABANDONED = """
import datetime, os, sys, torch
from fuser_dsl import CommunicationError, FusionDefinition, multidevice, ops

world = multidevice.Communicator.instance(timeout=120)
with FusionDefinition() as fd:
    x = fd.define_tensor([-1]).set_device_mesh([0, 1])
    fd.add_output(ops.set(x).set_device_mesh([0, 1]))
x.outer_split(0, 2).parallelize(0, "mesh_x")
if world.rank() == 0:
    assert fd.execute([torch.ones(1)])[0].tolist() == [1, 1]
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    try:
        fd.execute([torch.ones(1)])
    except CommunicationError as error:
        print(error, flush=True)
else:
    fd.execute([torch.ones(1)])
    os.kill(os.getpid(), int(sys.argv[1]))
os._exit(0)
"""


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_rank_that_dies_or_freezes_fails_the_others(fate):
    """Without torchrun, which would end the survivor itself."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command = [sys.executable, "-c", ABANDONED, str(int(getattr(signal, fate)))]
    survivor, other = (
        subprocess.Popen(
            command,
            env=environment(RANK=rank, WORLD_SIZE="2", **place),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        said, _ = survivor.communicate(timeout=180)
    finally:
        for process in (survivor, other):
            process.kill()
            process.communicate()
    assert "On rank 0, allgather among [0, 1] failed. Another process may have died" in said
