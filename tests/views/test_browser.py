"""Tuning in JupyterLab, in a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from support.pages import ROOT

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(
    not (CHROMIUM or os.environ.get("CI")), reason="needs chromium on the PATH"
)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


# It stops in the import of Optuna, while the workers start, until the interrupt has come.
EARLY = """
import os, sys, time

class Slow:
    def find_spec(self, name, *_):
        if name == "optuna.samplers":
            sys.meta_path.remove(self)
            print("half" + "way")
            while not os.path.exists("interrupted"):
                time.sleep(0.05)
            time.sleep(1)

sys.meta_path.insert(0, Slow())
tuning.tune(fd, inputs, schedule=by_hand, trials=6)
"""
LATE = """
def stall(trial, seen=[]):
    seen.append(trial)
    time.sleep(200 * (len(seen) == 2))

tuning.tune(fd, inputs, schedule=by_hand, trials=6, on_trial=stall)
"""
AGAIN = """
result = tuning.tune(fd, inputs, schedule=by_hand, trials=4)
print("resumed with", result.measured, "of", len(result.trials))
"""
MISTAKE = """
def mistaken(fd):
    fd["total"].split("rows", 4)

mistaken(fd)
"""


@pytest.fixture
def lab(tmp_path):
    """The address of the tuning notebook, with our own cells after its widget."""
    notebook = nbformat.read(ROOT / "notebooks/6_tuning.ipynb", as_version=4)
    last = next(n for n, cell in enumerate(notebook.cells) if "tuning.explore(" in cell.source)
    notebook.cells = [
        nbformat.v4.new_code_cell(cell.source)
        for cell in notebook.cells[: last + 1]
        if cell.cell_type == "code"
    ]
    notebook.cells += [nbformat.v4.new_code_cell(x.strip()) for x in (EARLY, LATE, AGAIN, MISTAKE)]
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    token = secrets.token_hex()
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(homes, str(tmp_path)) | {"JUPYTER_TOKEN": token}
    environment["FUSER_DSL_CACHE"] = str(tmp_path / "cache")
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = ["-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", *offline]
    with subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=environment) as server:
        try:
            details, deadline = tmp_path / f"jpserver-{server.pid}.json", time.monotonic() + 240
            while not (details.exists() and details.stat().st_size):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield f"{json.loads(details.read_text())['url']}lab/tree/explore.ipynb?token={token}"
        finally:
            server.terminate()


def test_a_session_of_exploring_interrupting_and_erring(lab, tmp_path):
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        page.set_viewport_size({"width": 1280, "height": 3000})  # it draws only cells in view
        page.set_default_timeout(240_000)
        page.goto(lab)
        page.get_by_text("| Idle").wait_for()

        def run(number):
            cell = page.locator(".jp-CodeCell").nth(number)
            cell.locator(".cm-content").click()
            page.keyboard.press("Control+Enter")
            return cell.locator(".jp-OutputArea")

        def interrupt():
            page.get_by_role("menuitem", name="Kernel", exact=True).click()
            page.locator(".lm-Menu").get_by_text("Interrupt Kernel", exact=True).click()

        run(0)
        loops = run(1).locator(".widget-html-content")
        loops.filter(has_text="in 4:  # vectorize").wait_for()
        page.get_by_label("lanes", exact=True).select_option("16")
        loops.filter(has_text="in 16:  # vectorize").wait_for()
        assert "in 4:" not in loops.inner_text()
        times = page.locator(".widget-label").filter(has_text="heuristic")
        assert "limit" in times.inner_text()

        (early := run(2)).get_by_text("halfway").wait_for()
        assert "starting the workers" in early.inner_text()
        interrupt()
        (tmp_path / "interrupted").touch()
        early.filter(has_text="KeyboardInterrupt").wait_for()

        (late := run(3)).filter(has_text="2 trials in").wait_for()
        assert late.locator("progress").is_visible() and "best" in late.inner_text()
        interrupt()
        late.filter(has_text=re.compile("interrupted.* 2 measured")).wait_for()
        assert not late.locator("progress").count()

        run(4).get_by_text("resumed with 2 of 4").wait_for()

        (mistake := run(5)).filter(has_text="ScheduleError").wait_for()
        lines = mistake.inner_text().strip().splitlines()
        assert len(lines) == 5 and lines[3].strip() == 'fd["total"].split("rows", 4)'
        assert lines[4].startswith("ScheduleError: total.split('rows', 4): total has no axis")
