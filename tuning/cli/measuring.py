"""`fuser-dsl tune` and `bench`."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from rich.progress import Progress
from torch import Tensor

from fuser_dsl import FuserError, testing
from fuser_dsl.planning import choice
from fuser_dsl.pytorch.fused import Fused
from fuser_dsl.runtime import timing
from fuser_dsl.runtime.executor import recording
from fuser_dsl.store.records import Trial
from fuser_dsl.testing import checking

from .. import api
from ..results import KernelResult, Result, duration
from .cases import Budget, Case, Request, cases
from .output import print_json, print_table, progress_bar, working
from .reading import UsageError

FORMAT, VERSION = "fuser-dsl bench", 1
INTERRUPTED = 130

Row = dict[str, Any]


def tune(request: Request, as_json: bool) -> int:
    done: list[tuple[Case, Result, dict[str, timing.Timing]]] = []
    with working():
        found = _checked(request)
        with progress_bar() as bar:
            for case in found:
                args, automatic = case.arguments(), case.step(case.unscheduled)
                result = _tuned(case, args, request.budget, bar)
                done.append((case, result, _before_and_after(case, args, automatic)))
                if result.interrupted:
                    break
    if as_json:
        print_json([c.describe() | _seconds(times) | _summary(r, times) for c, r, times in done])
    else:
        names = ["eager", "heuristic", "tuned", timing.LIMIT]
        rows = (
            [
                str(case),
                *(duration(times[name].seconds) for name in names),
                f"{_speedup(times):.2f}x",
                *_verdict(result),
            ]
            for case, result, times in done
        )
        print_table(["case", *names, "speedup", "measured", "failed", "search"], rows)
    return INTERRUPTED if done[-1][1].interrupted else 0


def bench(
    request: Request, save: Path | None, compare: Path | None, tolerance: float, as_json: bool
) -> int:
    if save and not save.expanduser().absolute().parent.is_dir():
        raise UsageError(f"--save {save}: there is no directory {save.parent}.")
    rows: list[Row] = []
    with working():
        found = _checked(request)
        saved = _saved_shares(compare, found) if compare else None
        for case in found:
            args = case.arguments()
            ours = case.step(case.fused)
            _check(case, args)
            times = _race(case, args, {"fused": ours})
            share, spread = times["fused"].share_of_limit, times["fused"].spread
            rows.append(
                case.describe() | _seconds(times) | {"share_of_limit": share, "spread": spread}
            )
    report = {"format": FORMAT, "version": VERSION, "results": rows}
    for row, before in zip(rows, saved or (), strict=False):
        row["slowdown"] = before / row["share_of_limit"] - 1
    slower = [(c, r) for c, r in zip(found, rows, strict=True) if r.get("slowdown", 0) > tolerance]
    if as_json:
        print_json(report)
    else:
        header = ["case", "eager", "fused", "limit", "of limit", *["vs saved"] * bool(saved)]
        print_table(header, map(_bench_cells, found, rows))
    for case, row in slower:
        print(
            f"error: {case} is {row['slowdown']:.0%} slower than in {compare}, relative to the "
            f"copy limit; {tolerance:.0%} is allowed.",
            file=sys.stderr,
        )
    if save and not (slower and compare and save.resolve() == compare.resolve()):
        save.expanduser().write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return 1 if slower else 0


def _checked(request: Request) -> list[Case]:
    """A mistake in the last case should not wait for the others to be measured."""
    found = cases(request)
    for case in found[1:]:
        case.arguments()
    return found


def _tuned(case: Case, args: list[Tensor], budget: Budget, bar: Progress) -> Result:
    seconds = budget.seconds or (inf if budget.trials else api.DEFAULT_SECONDS)
    line, started = bar.add_task(str(case), total=1, note="starting"), time.monotonic()
    trials: list[Trial] = []

    def show(trial: Trial) -> None:
        trials.append(trial)
        share = max((time.monotonic() - started) / seconds, len(trials) / (budget.trials or inf))
        best = min((t.seconds for t in trials if t.seconds), default=None)
        note = f"trial {len(trials)}" + (f", best {duration(best)}" if best else "")
        bar.update(line, completed=min(share, 0.99), note=note, refresh=True)

    automatic, schedule = case.step(case.unscheduled), case.fused.schedule
    if case.backward and case.fused._options.is_by_hand:  # each pass is searched by itself
        automatic = Fused(
            partial(case.fused.function, **case.keywords), None, case.fused.backward_schedule
        )
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    result = api.tune(automatic, args, schedule=schedule, on_trial=show, **budget._asdict())
    bar.update(line, completed=1, note=_verdict(result)[-1], refresh=True)
    return result


def _race(
    case: Case, args: list[Tensor], rivals: dict[str, Callable[..., Any]]
) -> dict[str, timing.Timing]:
    eager = case.step(case.fused.function)
    traffic = timing.traffic(args, eager(*map(timing.replica, args)))
    return timing.race({"eager": eager, **rivals}, args, traffic=traffic)


def _before_and_after(
    case: Case, args: list[Tensor], step: Callable[..., Any]
) -> dict[str, timing.Timing]:
    """Where the heuristic won, both are the same kernels. Two times would differ by noise alone."""
    heuristic, tuned = _under("off", step), _under("on", step)
    if _schedules("off", step, args) != _schedules("on", step, args):
        return _race(case, args, {"heuristic": heuristic, "tuned": tuned})
    times = _race(case, args, {"heuristic": heuristic})
    return times | {"tuned": times["heuristic"]}


def _schedules(mode: str, step: Callable[..., Any], args: list[Tensor]) -> list[object]:
    """The steps of each kernel that it launches, or None for a hand schedule's."""
    with choice.tuning_mode(mode), recording() as runs:
        step(*map(timing.replica, args))
        return [r.scheduler and choice.choose(r.problem, r.scheduler).schedule.steps for r in runs]


def _speedup(times: dict[str, timing.Timing]) -> float:
    return times["heuristic"].seconds / times["tuned"].seconds


def _under(mode: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return choice.tuning_mode(mode)(function)


def _check(case: Case, args: list[Tensor]) -> None:
    def results(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        return checking.results(case.step(function), inputs)

    with case.blamed():
        wide = [x.double() if x.is_floating_point() else x for x in args]
        exact, native = results(case.fused.function, wide), results(case.fused.function, args)
    actual = results(case.fused, args)
    if fault := testing.mismatch(actual, exact, native, checking.labels(len(actual), args)):
        raise FuserError(f"{case} does not match PyTorch in float64: {fault}.")


def _seconds(times: dict[str, timing.Timing]) -> Row:
    return {f"{name}_seconds": taken.seconds for name, taken in times.items()}


def _summary(result: Result, times: dict[str, timing.Timing]) -> Row:
    def kernel(k: KernelResult) -> Row:
        names = "scheduler shapes params status seconds heuristic_seconds limit_seconds measured"
        described = {name: getattr(k, name) for name in names.split()}
        counts = {"trials": len(k.trials), "illegal": k.illegal, "duplicates": k.duplicates}
        return described | counts | {"failures": k.failures}

    kernels = list(map(kernel, result.kernels))
    return {"speedup": _speedup(times), "measured": result.measured, "kernels": kernels}


def _verdict(result: Result) -> list[str]:
    failed = sum(trial.failure is not None for trial in result.trials)
    statuses = ", ".join(dict.fromkeys(kernel.status for kernel in result.kernels))
    return [str(result.measured), str(failed), statuses]


def _bench_cells(case: Case, row: Row) -> list[str]:
    times = [duration(row[f"{name}_seconds"]) for name in ("eager", "fused", timing.LIMIT)]
    change = [f"{row['slowdown']:+.0%}"] if "slowdown" in row else []
    return [str(case), *times, f"{row['share_of_limit']:.0%}", *change]


def _saved_shares(file: Path, found: Sequence[Case]) -> list[float]:
    """Each case's share of the copy limit, as `--save` wrote it."""
    try:
        data = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"--compare {file}: {error}") from error
    match data:
        case {"format": name, "version": 1, "results": list(rows)} if name == FORMAT:
            return [_saved_share(rows, case, file) for case in found]
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            raise UsageError(f"--compare {file}: a newer fuser-dsl wrote it. Upgrade to read it.")
    raise UsageError(f"--compare {file}: this is not a file that `bench --save` wrote.")


def _saved_share(rows: Sequence[object], case: Case, file: Path) -> float:
    wanted = case.describe()
    for row in rows:
        match row:
            case {"share_of_limit": int(share) | float(share), **rest} if 0 < share < inf:
                if all(rest.get(name) == value for name, value in wanted.items()):
                    return share
    raise UsageError(f"--compare {file}: it has no result for {case} on {case.device.type}.")
