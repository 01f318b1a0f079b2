"""`fuser-dsl cache`."""

from __future__ import annotations

from pathlib import Path

from fuser_dsl import settings
from fuser_dsl.store import export as store_export
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import show_shapes

from ..results import duration
from .output import counted, print_json, print_table
from .reading import UsageError


def show(as_json: bool) -> None:
    store = Store.current()
    store.check()
    winners, trials = store.winners(), store.trial_count()
    sizes = [file.stat().st_size for file in _kernels()]
    if as_json:
        results = [{k: v for k, v in w.to_json().items() if k != "steps"} for w in winners]
        counts = {"trials": trials, "kernels": len(sizes), "kernel_bytes": sum(sizes)}
        print_json({"directory": str(settings.cache_dir()), **counts, "results": results})
        return
    rows = [
        [
            w.summary,
            show_shapes(w.key.shapes),
            w.key.hardware,
            w.scheduler + ("" if w.finished else " (unfinished)"),
            duration(w.seconds),
            f"{w.speedup:.2f}x",
        ]
        for w in winners
    ]
    if rows:
        print_table(["math", "shapes", "hardware", "scheduler", "tuned", "speedup"], rows, words=4)
    print(
        f"{settings.cache_dir()}: {counted(len(winners), 'tuned result')}, "
        f"{counted(trials, 'trial')}, {counted(len(sizes), 'kernel')} ({sum(sizes) / 1e6:.1f} MB)"
    )


def export(file: Path, as_json: bool) -> None:
    store, file = Store.current(), file.expanduser()
    if file.resolve() == store.path.resolve():
        raise UsageError(f"{file} is the store itself. Export to another file.")
    store.check()
    winners = store.winners()
    file.write_text(store_export.dumps(winners), encoding="utf-8")
    done = f"Exported {counted(len(winners), 'result')} to {file}."
    _report({"exported": len(winners), "file": str(file)}, done, as_json)


def import_(file: Path, as_json: bool) -> None:
    winners = store_export.read(file.expanduser())
    added = Store.current().merge(winners)
    settings.invalidate()
    done = f"Imported {added} of {counted(len(winners), 'result')}."
    rest = " The store's own were as fast for the rest." if added < len(winners) else ""
    _report({"imported": added, "skipped": len(winners) - added}, done + rest, as_json)


def clear(only_kernels: bool, as_json: bool) -> None:
    results = 0
    if not only_kernels:
        results = len(Store.current().winners())
        Store.current().clear()
    files = _kernels()
    for file in (*files, *(settings.cache_dir() / "plans").glob("[0-9a-f]" * 40 + ".pickle")):
        file.unlink(missing_ok=True)
    kernels = len(files)
    settings.invalidate()
    done = f"Deleted {counted(results, 'tuned result')} and {counted(kernels, 'kernel')}."
    _report({"results": results, "kernels": kernels}, done, as_json)


def _kernels() -> list[Path]:
    """Only our own files: the directory is the user's choice, and may hold others."""
    return list((settings.cache_dir() / "kernels").glob("[0-9a-f]" * 40 + ".so"))


def _report(data: object, sentence: str, as_json: bool) -> None:
    if as_json:
        print_json(data)
    else:
        print(sentence)
