"""Each `python` block of the manual is a whole program, and runs. Fragments are fenced `py`."""

import re

import pytest
from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(launch, name):
    if re.search(r"^ *(import|from) torch", PROGRAMS[name], re.MULTILINE):
        pytest.importorskip("torch")
    assert "Traceback" not in launch.script(PROGRAMS[name]).finish(seconds=90)


def test_the_readme_runs_in_a_jupyter_kernel(launch):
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
    program = PROGRAMS["README.md-0"]
    redefined = program.replace("sum(range(limit))", "-limit")
    awaited = "with rpc.LocalCluster(1):\n    print('awaited', await rpc.rpc_async(1, total, (3,)))"
    env = {"IPYTHONDIR": launch.folder, "JUPYTER_DATA_DIR": launch.folder}
    output = launch.script(notebook, program, redefined, awaited, env=env).finish(seconds=90)
    for expected in "499999500000", "['hello']", "#remote_op: sum", "-1000000", "awaited -3":
        assert expected in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
