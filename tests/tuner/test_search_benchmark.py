"""benchmarks/search.py, on a space of four points."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import search


def test_spaces_are_timed_saved_and_replayed(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(search, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setitem(search.RETIMING_SECONDS, "cpu", 0.2)
    file, problems = tmp_path / "spaces.json.gz", ["row_sum:8x512:f32", "row_sum:16x512:f32"]
    timing = (
        f"time {file} --device cpu --jobs 1 --points 4 --problem {' --problem '.join(problems)}"
    )
    search.main(timing.split())
    assert list(search.read(file)) == problems
    search.main(f"replay {file} --seeds 2 --measurements 4 --plot {tmp_path}/plot.png".split())
    assert capsys.readouterr().out.count("within 3% of the best: 100%") == 4
    assert (tmp_path / "plot.png").stat().st_size
