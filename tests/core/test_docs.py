import re
import runpy

import pytest

import trainrig
from support import REPO
from trainrig import testing

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/**/*.md")), *sorted(REPO.glob("plugins/*/README.md"))]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_generated_pages_are_current():
    for name, lines in runpy.run_path(REPO / "docs" / "generate.py")["PAGES"].items():
        assert (REPO / "docs/reference" / name).read_text(encoding="utf-8") == "\n".join(lines()), "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_lead_somewhere_and_yaml_snippets_are_valid_configs(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        assert (linked := page.parent / target if target else page).exists(), target
        assert not anchor or anchor in anchors_in(linked), f"{target}#{anchor}"
    (tmp_path / "model.py").touch()
    for snippet in re.findall(r"```yaml\n(?!# \S+\n)(.*?)```", text, re.DOTALL):  # test_guides runs named ones.
        (tmp_path / "snippet.yaml").write_text(snippet)
        base = {"model": "model.py:Net", "optimizer": "adamw", "checkpoint": {"monitor": "val/loss"}}
        trainrig.Engine.from_config(base, "snippet.yaml")


def test_every_public_name_is_documented():
    manual = (REPO / "docs/reference/api.md").read_text(encoding="utf-8")
    described = re.findall(r"^### (\w+)\n\n\S", manual, re.MULTILINE)
    described += re.findall(r"^- `(\w+)[^`]*`: \S", manual, re.MULTILINE)
    assert {*trainrig.__all__, *trainrig._ON_FIRST_USE, *testing.__all__} - set(described) == set()
