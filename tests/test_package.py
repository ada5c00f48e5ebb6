"""What the manual promises of the package as a whole: its layers, its docstrings, its links and its wheel."""

import ast
import inspect
import re
import textwrap
import zipfile
from pathlib import Path

import pytest

import numpyro_vkf

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path.relative_to(ROOT) for path in ROOT.glob("numpyro_vkf/**/*.py"))


def public_names():
    names = {name: getattr(numpyro_vkf, name) for name in numpyro_vkf.__all__}
    for module in (numpyro_vkf.models, numpyro_vkf.plots, numpyro_vkf.reference):
        prefix = module.__name__.removeprefix("numpyro_vkf.")
        names |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
        del names[prefix]
    return names | {f"guide.{name}": x for name, x in vars(numpyro_vkf.AutoVKF).items() if not name.startswith("_")}


def test_every_public_name_has_an_example_and_a_line_in_the_manual():
    page = (ROOT / "docs/api.md").read_text()
    for name, value in public_names().items():
        _, example = inspect.getdoc(value).split("Example::\n")
        assert ast.parse(textwrap.dedent(re.split(r"\n(?=\S)", example)[0])).body, name
        assert re.search(rf"`{re.escape(name)}[`(]", page), name


def test_imports_point_down_the_layout():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/contributing.md").read_text(), re.MULTILINE)
    parts = [part for row in rows for part in re.findall(r"`(\w+)(?:\.py|/)`", row)]
    assert sorted(parts) == sorted({Path(path.parts[1]).stem for path in SOURCES})
    for path in SOURCES:
        own = Path(path.parts[1]).stem
        imported = set(re.findall(r"^\s*(?:from|import) numpyro_vkf\.(\w+)", (ROOT / path).read_text(), re.MULTILINE))
        assert imported <= set(parts[parts.index(own) :]), path
        assert not (imported and own in ("models", "reference")), path
        assert own != "solvers" or imported <= {"solvers"}, path


def test_the_recursions_are_reached_through_the_solver_interface():
    for path in (path for path in SOURCES if path.parts[1] != "solvers"):
        assert set(re.findall(r"numpyro_vkf\.solvers\.(\w+)", (ROOT / path).read_text())) <= {"linalg", "parallel"}, (
            path
        )


def test_links_in_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (page, anchor)


def test_the_wheel_holds_the_package_and_nothing_else(tmp_path, monkeypatch):
    from hatchling.build import build_wheel

    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == {path.as_posix() for path in SOURCES} | {"numpyro_vkf/py.typed"}
