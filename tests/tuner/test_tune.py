"""`tune` with real workers. What wins depends on the clock, so only the bookkeeping is asserted."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import tuner_support as support
from tuner_support import plus_one, row_sums, tiled

import fuser_dsl
from fuser_dsl import FusionDefinition, InputError, ScheduleError, ops, testing, tuning
from fuser_dsl.store.records import StoreError
from fuser_dsl.tuning import runner, session, workers
from fuser_dsl.tuning.pool import Pool


def causes(result):
    return {t.params["tile"]: t.failure and t.failure.partition(":")[0] for t in result.trials}


def clock(monkeypatch, **answers):
    """Changes what the workers report from the named calls."""
    ask = Pool.ask

    def altered(self, job, method, *arguments, timeout):
        answer = ask(self, job, method, *arguments, timeout=timeout)
        return answers[method](answer) if method in answers else answer

    monkeypatch.setattr(Pool, "ask", altered)


def test_the_winner_is_used_at_once_and_a_second_call_measures_nothing(device):
    fd, x = row_sums(), torch.randn(33, 1001, device=device)
    fd.execute([x])
    result = tuning.tune(fd, [x], trials=5)
    assert result.measured == len(result.trials) == 5
    assert all(trial.seconds > 0 and trial.failure is None for trial in result.trials)
    assert result.speedup >= 1
    with testing.no_compiles():
        kernel = fd.explain([x]).kernels[0]
        assert (kernel.origin, vars(kernel.params)) == ("tuned", result.kernels[0].params)
        testing.assert_matches(fd, [x])
        again = tuning.tune(row_sums(), [x], seconds=1000)
    assert (again.measured, again.speedup, again.trials) == (0, result.speedup, result.trials)
    assert tuning.tune(fd, [x], trials=2, force=True).measured == 2


@pytest.mark.parametrize(
    ("gain", "noise", "wins"), [(0.1, 0.05, True), (0.1, 0.2, False), (0.005, 0, False)]
)
def test_the_heuristic_stays_unless_beaten_by_more_than_the_noise(monkeypatch, gain, noise, wins):
    clock(monkeypatch, final=lambda _: runner.Final([1 - gain], [noise], 1.0, 0.5))
    result = tuning.tune(plus_one(), [torch.randn(4096)], trials=2)
    assert result.kernels[0].params == result.trials[wins].params
    assert result.speedup == (1 / (1 - gain) if wins else 1)


def test_a_kernel_at_the_limit_is_left_alone(monkeypatch):
    clock(monkeypatch, baseline=lambda b: b._replace(limit_seconds=b.seconds))
    fd, args = plus_one(), [torch.randn(4096)]
    result = tuning.tune(fd, args)
    assert (result.measured, result.kernels[0].status) == (1, "at the limit")
    assert fd.explain(args).kernels[0].origin == "tuned"


def test_a_spent_budget_still_tries_a_few(monkeypatch):
    clock(monkeypatch, baseline=lambda b: b._replace(limit_seconds=b.seconds / 2))
    result = tuning.tune(row_sums(), [torch.randn(8, 512)], seconds=0.001)
    assert (result.measured, result.kernels[0].status) == (session.FEWEST_TRIALS, "budget spent")


def test_faulty_candidates_lose_and_the_search_goes_on(monkeypatch):
    monkeypatch.setattr(session, "SHORTEST_TIMEOUT", 3)
    expected = {
        8: None,
        support.WRITES_HALF: "wrong",
        support.CRASHES: "crash",
        support.HANGS: "hang",
        support.DOES_NOT_COMPILE: "compile",
        -1: "illegal",
        support.IS_KILLED_ONCE: None,
    }
    result = tuning.tune(plus_one(), [torch.randn(4096)], schedule=tiled(*expected), trials=99)
    assert causes(result) == expected
    assert (result.measured, result.kernels[0].status) == (6, "space exhausted")
    assert result.kernels[0].params["tile"] in (8, support.IS_KILLED_ONCE)
    assert any("SIGSEGV" in (trial.failure or "") for trial in result.trials)
    assert "1 crash" in str(result)


@pytest.mark.parametrize(
    "x",
    [torch.full((8,), -1), torch.arange(8, dtype=torch.uint8), torch.full((8,), torch.nan)],
    ids=["zeros", "bytes", "NaN"],
)
def test_no_right_answer_looks_like_poison(x):
    schedule = tiled(2, support.WRITES_HALF)
    result = tuning.tune(plus_one(x.dtype), [x], schedule=schedule, trials=2)
    assert causes(result) == {2: None, support.WRITES_HALF: "wrong"}


def test_the_reference_is_evaluated_only_for_a_result_unlike_the_heuristics(monkeypatch):
    call, methods = workers.LocalWorker.call, []
    monkeypatch.setattr(
        workers.LocalWorker, "call", lambda *given: methods.append(given[1]) or call(*given)
    )
    tuning.tune(plus_one(), [torch.randn(64)], schedule=tiled(2, 4), trials=2)
    assert methods.count("time") == 2 and "evaluate_reference" not in methods
    result = tuning.tune(plus_one(), [torch.randn(64)], schedule=tiled(2, support.WRITES_HALF))
    assert methods.count("evaluate_reference") == 2
    assert result.kernels[0].failures == {"wrong": 1}


def test_a_gpu_times_candidates_while_others_compile(monkeypatch):
    monkeypatch.setattr(runner.Job, "minds_builders", False)
    result = tuning.tune(row_sums(), [torch.randn(8, 512)], trials=6)
    assert result.measured == len({str(trial.params) for trial in result.trials}) == 6
    assert workers._kept.is_fit


def test_candidates_are_built_while_the_workers_start_and_each_is_timed_once(monkeypatch):
    monkeypatch.setattr(Pool, "is_starting", True)
    monkeypatch.setattr(Pool, "width", 6)
    monkeypatch.setattr(session.budget, "shares", lambda *_: [0])  # no time is left after that
    clock(monkeypatch, baseline=lambda b: b._replace(limit_seconds=b.seconds / 2))
    result = tuning.tune(row_sums(), [torch.randn(8, 512)], seconds=600)
    assert result.measured == len({str(trial.params) for trial in result.trials}) == 6


def test_workers_do_not_import_the_tracer():
    code = "import sys, fuser_dsl.tuning.runner; sys.exit('sympy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_winner_is_not_compiled_twice(monkeypatch):
    clock(monkeypatch, final=lambda _: runner.Final([0.5], [0], 1.0, 0.5))
    fd, args = row_sums(), [torch.randn(8, 512)]
    fd.execute(args)
    with testing.no_compiles():
        assert tuning.tune(fd, args, trials=2).speedup == 2
        testing.assert_matches(fd, args)


def test_workers_that_died_while_idle_are_replaced():
    tuning.tune(row_sums(), [torch.randn(8, 512)], trials=1)
    os.kill(workers._kept.timer._running.process.pid, signal.SIGKILL)
    assert tuning.tune(row_sums(), [torch.randn(9, 512)], trials=2).kernels[0].failures == {}


def test_a_schedule_that_never_works_is_an_error(store):
    with pytest.raises(ScheduleError, match=r"No setting that was tried works.* illegal: y.split"):
        tuning.tune(plus_one(), [torch.randn(8)], schedule=tiled(0, -1))
    assert store.winners() == []


@pytest.mark.parametrize("seconds", [0.5, 2.0])
def test_a_hand_schedule_can_replace_several_kernels(monkeypatch, seconds):
    def define():
        with FusionDefinition() as fd:
            x, y = (fd.define_tensor([-1, -1], contiguity=True) for _ in range(2))
            fd.add_output(ops.sum(ops.sum(x, [0]).named("columns"), [0]) * ops.max(y, [1]))
        return fd

    def by_hand(fd, knobs):
        assert knobs.inputs[0].is_meta
        fd["columns"].split(0, knobs.choice("tile", [4]))

    clock(monkeypatch, final=lambda _: runner.Final([seconds], [0], 1.0, 0.1))
    fd, args = define(), [torch.randn(9, 33), torch.randn(5, 7)]
    automatic = [kernel.scheduler for kernel in fd.explain(args).kernels]
    assert len(automatic) > 1
    result = tuning.tune(fd, args, schedule=by_hand)
    assert result.speedup == 1 / seconds
    assert ("unused" in repr(result)) == (seconds >= 1)
    used = [kernel.scheduler for kernel in define().explain(args).kernels]
    assert used == (["manual"] if seconds < 1 else automatic)
    testing.assert_matches(fd, args)
    assert tuning.tune(define(), args, schedule=by_hand).measured == 0


def test_any_callable_is_tuned_on_copies_of_its_arguments(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_TUNING", "require")
    double, sums = fuser_dsl.fuse(lambda x, scale: x.mul_(scale)), row_sums()

    def model(x):
        return sums.execute([double(double(x, 2.0), 2.0)])

    result = tuning.tune(model, [x := torch.ones(8, 64)], trials=2)
    assert {k.scheduler: k.calls for k in result.kernels} == {"pointwise": 2, "reduction": 1}
    assert result.measured == 4
    header, *_, total = map(str.split, str(result).splitlines())
    assert header[2:7] == ["calls", "heuristic", "tuned", "saved", "speedup"]
    assert total[:2] + total[-2:] == ["total", "3", f"{result.speedup:.2f}x", "4"]
    assert torch.equal(x, torch.ones(8, 64))
    assert model(x)[0].tolist() == [16 * 64] * 8


def test_many_cases_print_as_a_table_and_each_plots():
    cases = [[torch.randn(8, 300)], [torch.randn(16, 600)]]
    results = tuning.tune_many(row_sums(), cases, trials=2)
    assert [line.split()[0] for line in str(results).splitlines()] == ["shapes", "8x300", "16x600"]
    pytest.importorskip("matplotlib")
    figure = results[0].plot()
    assert len(figure.axes[0].collections[0].get_offsets()) == 2
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.get_facecolor()[3] == figure.axes[0].get_facecolor()[3] == 0


def test_ctrl_c_gives_the_best_so_far_and_the_search_resumes(request):
    # A background job inherits a handler that ignores it.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    seen, fd, args = [], row_sums(), [torch.randn(8, 512)]

    def interrupt(trial):
        seen.append(trial)
        if len(seen) == 2:
            signal.raise_signal(signal.SIGINT)

    result = tuning.tune(fd, args, trials=4, on_trial=interrupt)
    assert result.interrupted
    assert result.trials == seen
    assert fd.explain(args).kernels[0].origin == "tuned"
    resumed = tuning.tune(fd, args, trials=4)
    assert (resumed.measured, resumed.trials[:2], resumed.interrupted) == (2, seen, False)
    seen.clear()
    forced = tuning.tune(fd, args, trials=4, force=True, on_trial=interrupt)
    assert forced.interrupted and forced.trials == seen
    assert tuning.tune(fd, args).speedup == resumed.speedup


SCRIPT = """
import os, signal, sys, torch, tuning
from tuner_support import row_sums
from tuning import workers

workers.MOST_BUILDERS = 1
rows, last = map(int, sys.argv[1:])
seen = []

def note(trial):
    seen.append(trial)
    print(workers._kept.timer._running.process.pid, trial.seconds, flush=True)
    if len(seen) == last:
        os.kill(os.getpid(), signal.SIGKILL)

tuning.tune(row_sums(), [torch.randn(rows, 512)], trials=4, on_trial=note)
"""


def start_script(folder, rows, killed_after=0):
    """It has no `__main__` guard."""
    if not (script := folder / "script.py").exists():
        script.write_text(SCRIPT)
    command = [sys.executable, script, str(rows), str(killed_after)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_kill_9_loses_no_finished_trial_and_leaves_no_worker(tmp_path):
    process = start_script(tmp_path, 8, killed_after=3)
    pids, times = zip(*map(str.split, process.communicate()[0].splitlines()), strict=True)
    assert process.returncode == -signal.SIGKILL
    result = tuning.tune(row_sums(), [torch.randn(8, 512)], trials=4)
    assert result.measured == 1
    assert [trial.seconds for trial in result.trials[:3]] == list(map(float, times))
    deadline = time.monotonic() + 30
    while is_running(pids[0]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(pids[0])


@pytest.mark.slow
def test_four_tuners_share_one_store(store, tmp_path):
    others = [start_script(tmp_path, rows) for rows in (8, 8, 100)]
    others[0].stdout.readline()
    tuning.tune(row_sums(), [torch.randn(1000, 512)], trials=4)
    for process in others:
        process.communicate()
        assert process.returncode == 0
    store.check()
    assert sorted(winner.key.shapes[0][0] for winner in store.winners()) == [8, 100, 1000]
    assert all(len(store.trials(w.key, w.space)) >= 4 for w in store.winners())


def test_a_damaged_store_stops_the_tuner_before_it_starts(store):
    store.path.write_bytes(junk := b"junk" * 999)
    with pytest.raises(StoreError, match="is damaged"):
        tuning.tune(plus_one(), [torch.randn(8)])
    assert store.path.read_bytes() == junk


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tuning.tune(plus_one(), x), r"list of arguments, as in \[x\], got Tensor"),
        (lambda x: tuning.tune("softmax", [x]), "definition or a callable, got str"),
        (lambda x: tuning.tune(torch.sin, [x]), "launched no fuser-dsl kernel"),
        (lambda x: tuning.tune(plus_one(), [x.to("meta")]), "got a meta tensor"),
        (lambda x: tuning.tune(plus_one(), [x], seconds=0), "seconds must be a positive"),
        (lambda x: tuning.tune(plus_one(), [x], trials=1.5), "trials must be a positive whole"),
        (lambda x: tuning.tune(plus_one(), [x], seed=-1), "seed must be a whole number"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.randn(8))


def test_a_hand_scheduled_definition_needs_its_knobs():
    fd = plus_one()
    fd["y"].split(0, 4)
    with pytest.raises(InputError, match=r"scheduled by hand.*schedule=by_hand"):
        tuning.tune(fd, [torch.randn(8)])


def test_explore_redraws_as_knobs_turn():
    pytest.importorskip("ipywidgets")
    (panel,) = tuning.explore(plus_one(), [torch.randn(700)], schedule=tiled(4, 35, -1)).children
    menu, controls, loops = panel.children
    button, times = controls.children
    assert "175" in loops.value
    menu.value = 35
    assert "35" in loops.value
    assert "175" not in loops.value
    assert "heuristic" in times.value
    times.value = ""
    button.click()
    assert "heuristic" in times.value
    menu.value = -1
    assert "Refused" in loops.value
    assert button.disabled


def test_explore_shows_any_error_in_place_of_the_old_loops_and_time():
    pytest.importorskip("ipywidgets")

    def by_hand(fd, knobs):
        fd.tensors()[-1].split(0, 64 // (knobs.choice("a", [3, 2]) - knobs.choice("b", [1, 2])))

    (panel,) = tuning.explore(plus_one(), [torch.randn(700)], schedule=by_hand).children
    a, b, controls, loops = panel.children
    a.value = 2
    assert "64" in loops.value and "heuristic" in controls.children[1].value
    b.value = 2
    assert "ZeroDivisionError" in loops.value and "64" not in loops.value
    assert controls.children[1].value == ""
