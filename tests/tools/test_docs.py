"""Runs the Python examples of every page, each page's in order, and follows their links."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import fp8blk
from support.tiny_models import TOKENS, make_model

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def what_pages_assume(device):
    """The names that the docs use without making them. The README's examples must stand alone."""
    layer = torch.nn.Linear(256, 384, dtype=torch.bfloat16, device=device)
    w, w_scales = fp8blk.quantize_weight(layer.weight.detach())
    fp8blk.convert(make_model("llama")).save_pretrained("smollm2-fp8")
    return {
        "torch": torch,
        "fp8blk": fp8blk,
        "x": torch.randn(5, 256, dtype=torch.bfloat16, device=device),
        "layer": layer,
        "weight": layer.weight.detach(),
        "w": w,
        "w_scales": w_scales,
        "model": make_model("llama").to(device),
        "another_model": make_model("llama").to(device),
        "tokens": TOKENS.to(device),
    }


def assert_is_the_signature(text):
    names = {}
    exec(f"def {text.strip()}: ...", {"torch": torch}, names)
    ((name, shown),) = names.items()
    shown, real = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (shown, getattr(fp8blk, name))
    )
    assert shown == real


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=name_of)
def test_examples(device, page, tmp_path, monkeypatch, request, fresh_compiler):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: fp8blk.enable_fusion(False))
    names = {} if page == README else what_pages_assume(device)
    for index, text in enumerate(examples_of(page)):
        if re.match(r"\w+\(.*\*,", text):
            assert_is_the_signature(text)
        else:
            exec(
                compile(text.replace('"cuda"', f'"{device}"'), f"{page.name}, example {index}", "exec"), names
            )


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"
