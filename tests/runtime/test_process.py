"""A full disk is an error that can be caught, and a fork inherits no lock that is held."""

import os
import resource
import signal
import threading
import time

import pytest
import torch

from fuser_dsl import FuserError
from fuser_dsl.codegen import compiler
from fuser_dsl.ir import expr
from fuser_dsl.runtime import binaries, executor, generalisation

X = torch.arange(8.0)


def holds_in_a_child(function):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            torch.set_num_threads(1)  # as a DataLoader's worker does
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("cached", [False, True], ids=["compiling", "loading"])
def test_having_no_room_for_files_is_an_error_that_passes(cached, define, cache):
    fd = define(lambda x: x * 3, X)
    compiler.import_tvm()

    def short_of_room():
        if cached:
            fd._executor().precompile([X])
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, usual[1]))
        with pytest.raises(FuserError, match=r"no room for a kernel's files .* set TMPDIR"):
            fd.execute([X])
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert torch.equal(fd.execute([X])[0], X * 3)

    assert holds_in_a_child(short_of_room)


def test_a_fork_waits_for_a_plan_that_may_be_importing(define, monkeypatch):
    inside, done, planner = threading.Event(), [], executor.Planner

    def slowly(*arguments):
        inside.set()
        time.sleep(0.2)
        done.append(True)
        return planner(*arguments)

    def nothing_is_half_done():
        assert done

    monkeypatch.setattr(executor, "Planner", slowly)
    (thread := threading.Thread(target=define(lambda x: x + 1, X).explain, args=([X],))).start()
    inside.wait()
    assert holds_in_a_child(nothing_is_half_done)
    thread.join()


def test_a_fork_while_another_thread_plans_and_compiles(define, cache):
    compiler.import_tvm()
    inside = threading.Event()

    def busy():
        with (
            executor._planning,
            generalisation._choosing,
            binaries._compiling,
            compiler._llvm,
            expr._interning,
        ):
            inside.set()
            time.sleep(0.2)

    def plans_and_compiles():
        assert torch.equal(define(lambda x: x + 17, X).execute([X])[0], X + 17)

    (thread := threading.Thread(target=busy)).start()
    inside.wait()
    assert holds_in_a_child(plans_and_compiles)
    thread.join()
