"""The manual: its Python samples run, and what it points to exists. ctest runs the C++ samples."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
TOP_FOLDERS = ("bindings", "docs", "examples", "include", "python", "src", "tests", "tools")


def samples_of(page):
    """Each is padded, so that a traceback gives its line in the page."""
    text = page.read_text()
    blocks = (block for block in FENCED.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


def run_samples(page, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    names = {}
    for sample in samples_of(page):
        exec(compile(sample, page, "exec"), names)


@pytest.mark.only("cpu", "gpu")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=lambda p: p.name)
def test_samples_run(target, page, tmp_path):
    """A page has a process of its own, so it cannot lean on another page's imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    environment = {"CUDA_VISIBLE_DEVICES": ""} if target.device == "cpu" else {}
    with ProcessPoolExecutor(1, context) as process:
        process.submit(run_samples, page, tmp_path, environment).result()


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    prose = prose_of(page)
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose):
        name, _, anchor = link.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors_of(linked), link
    for path in re.findall(rf"`((?:{'|'.join(TOP_FOLDERS)})/[\w./*]*)[` ]", prose):
        assert any(ROOT.glob(path.rstrip("/"))), path


def test_readme_lists_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_api_reference_is_current():
    tool = ROOT / "tools" / "api_reference.py"
    written = subprocess.check_output([sys.executable, tool], text=True)
    assert (ROOT / "docs" / "api.md").read_text() == written, f"run: python {tool} > docs/api.md"
