"""The README's snippets run as they stand, and the docs' links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.conftest import HAS_HOPPER

ROOT = Path(__file__).parent.parent
SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("snippet", SNIPPETS, ids=["backend", "attention", "int8"])
def test_a_snippet(snippet, op_runs, capsys):
    if "transformers" in snippet:
        pytest.importorskip("transformers")
    exec(snippet, {"__name__": "__main__"})
    if "explain" in snippet:
        assert ("2 swapped" if HAS_HOPPER else "2 declined") in capsys.readouterr().out
    else:
        assert op_runs


@pytest.mark.parametrize("page", ["experts.md", "quantized.md"])
def test_the_snippets_of_a_page(page, op_runs):
    pytest.importorskip("transformers")
    for snippet in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    ):
        op_runs.clear()
        exec(snippet, {"__name__": "__main__"})
        assert op_runs


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
