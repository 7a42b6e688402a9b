import re
from pathlib import Path

import pytest
import torch
from llama import Llama
from parameterized import parameterized
from ranks import on_ranks, shared_directory
from training import tokens

import float8comm
import float8comm.distributed as dist8

pytestmark = [pytest.mark.off_route, pytest.mark.same_on_any_torch]

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SAMPLES = [
    (page.stem, code)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@parameterized.expand(SAMPLES)
@on_ranks(4)
def test_samples_run(page, code):
    with shared_directory() as path:
        given = {"model": Llama(), "batch": tokens(), "device": torch.device("cpu"), "path": path}
        exec(compile(code, page, "exec"), given)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [h.lower().replace("'", "").replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, anchor


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    options = float8comm.Float8CommConfig.__annotations__
    for name in (*float8comm.__all__, *dist8.__all__, *dist8.functional.__all__, *options):
        assert re.search(f"`{name}[`(]", page), name
