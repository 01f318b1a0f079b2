"""`tuning.explore` in JupyterLab, in a real browser."""

import json
import os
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


@pytest.fixture
def lab(tmp_path):
    """The address of the tuning notebook, cut off after its widget, on a server of its own."""
    notebook = nbformat.read(ROOT / "notebooks/6_tuning.ipynb", as_version=4)
    last = next(n for n, cell in enumerate(notebook.cells) if "tuning.explore(" in cell.source)
    notebook.cells = [
        nbformat.v4.new_code_cell(cell.source)
        for cell in notebook.cells[: last + 1]
        if cell.cell_type == "code"
    ]
    nbformat.write(notebook, tmp_path / "explore.ipynb")
    token = secrets.token_hex()
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(homes, str(tmp_path)) | {"JUPYTER_TOKEN": token}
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


def test_a_control_redraws_the_loops_and_times_them(lab):
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        page.set_default_timeout(240_000)
        page.goto(lab)
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        loops = page.locator(".widget-html-content")
        loops.filter(has_text="in 4:  # vectorize").wait_for()
        page.get_by_label("lanes", exact=True).select_option("16")
        loops.filter(has_text="in 16:  # vectorize").wait_for()
        assert "in 4:" not in loops.inner_text()
        times = page.locator(".widget-label").filter(has_text="heuristic")
        assert "limit" in times.inner_text()
