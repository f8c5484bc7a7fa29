"""Each `python` block of the manual runs: as a whole program, or in the tutorial as a cell.

Fragments are fenced `py`.
"""

import os
import re

import pytest
from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    if page != TUTORIAL
    for number, code in enumerate(blocks_of(page))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(launch, name):
    if re.search(r"^ *(import|from) torch", PROGRAMS[name], re.MULTILINE):
        pytest.importorskip("torch")
    assert "Traceback" not in launch.script(PROGRAMS[name]).finish(seconds=90)


def run_cells(launch, *cells, **env):
    """What the cells print in a real Jupyter kernel."""
    pytest.importorskip("ipykernel")
    notebook = """
        import sys
        from jupyter_client.manager import start_new_kernel

        manager, client = start_new_kernel()
        try:
            for cell in sys.argv[1:]:
                assert client.execute_interactive(cell, timeout=60)["content"]["status"] == "ok"
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    """
    env |= {"IPYTHONDIR": launch.folder, "JUPYTER_DATA_DIR": launch.folder}
    return launch.script(notebook, *cells, env=env).finish(seconds=90)


def test_the_readme_runs_in_a_jupyter_kernel(launch):
    program = PROGRAMS["README.md-0"]
    redefined = program.replace("sum(range(limit))", "-limit")
    awaited = "with rpc.LocalCluster(1):\n    print('awaited', await rpc.rpc_async(1, total, (3,)))"
    output = run_cells(launch, program, redefined, awaited)
    for expected in "499999500000", "['hello']", "#remote_op: sum", "-1000000", "awaited -3":
        assert expected in output


def test_the_tutorial(launch):
    ssh = launch.folder / "ssh"  # for which every host is this one
    ssh.write_text('#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\nshift 2\nexec sh -c "$*"\n')
    ssh.chmod(0o755)
    path = f"{launch.folder}{os.pathsep}{os.environ['PATH']}"
    output = run_cells(launch, *blocks_of(TUTORIAL), PATH=path, RPCFAST_BIND_ADDRESS="127.0.0.1")
    degrees = re.findall(r"(?:here|pool|points|shared|cluster): (\d+)", output)
    first, pooled, fewer, *same = map(int, degrees)
    assert first == pooled > fewer and same == [fewer] * 3
    assert "of a remote object: 11" in output
    assert "#remote_op: fit" in output and "#remote_op: score" in output
    assert "#remote_op: score" in (launch.folder / "trace.json").read_text()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_demo(launch, tmp_path):
    for number in range(50):
        (tmp_path / f"{number}.txt").write_text("Größe apple " * number + "pear", encoding="utf-8")
    demo = launch.script(ROOT / "examples" / "word_index.py", tmp_path, "--find", "GRÖßE")
    output = demo.finish()
    assert "2,500 words, 3 distinct" in output
    assert "in 49 files, most often: 49.txt, 48.txt, 47.txt" in output
    assert "rpc_async#add(worker0 -> worker" in output  # which scopes fit the table varies
    assert "#remote_op: split" in (tmp_path / "trace.json").read_text()


def test_the_vector_environment(launch):
    pytest.importorskip("gymnasium")
    output = launch.script(ROOT / "examples" / "vector_environment.py", "-n", 2).finish()
    # An episode has at most 500 steps, and a pole that is pushed at random falls in about 20.
    assert 4 <= int(re.fullmatch(r"2,000 steps, in which (\d+) episodes ended\n", output)[1]) < 10
