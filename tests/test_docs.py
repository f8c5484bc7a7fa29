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
    assert "#remote_op: split" in output
    assert (tmp_path / "trace.json").exists()
