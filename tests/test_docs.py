import ast
import html
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxfit

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MODULES = jaxfit, jaxfit.sklearn, jaxfit.losses, jaxfit.analytic, jaxfit.plot, jaxfit.datasets
MADE = "jaxfit.Booster", "jaxfit.BoostingConfig"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def figures(text):
    return [float(found) for found in re.findall(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?", text)]


def anchors(page):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=name_of)
def test_examples_print_what_their_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    source, names = "".join(examples(page)), {}
    if "from flax" in source:
        pytest.importorskip("flax")
    for statement in ast.parse(source).body:
        with jax.numpy_rank_promotion("allow"):
            exec(compile(ast.Module([statement], []), page.name, "exec"), names)
        line, output = source.splitlines()[statement.lineno - 1], capsys.readouterr().out
        if line.startswith("print("):
            assert output.strip(), line
            assert not re.search(r"\b(nan|inf)\b", output), line
            if claimed := figures(line.partition("  # ")[2]):
                assert figures(output)[-len(claimed) :] == pytest.approx(claimed, rel=1e-3), line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []


def test_every_chart_shows_its_tables_current_figures():
    script = runpy.run_path(str(DOCS / "charts.py"))
    charts = dict(script["charts"]())
    assert len(charts) == (DOCS / "performance.md").read_text().count("](charts/")
    assert set(charts) == set((DOCS / "charts").iterdir()), "Run python docs/charts.py."
    for path, contents in charts.items():
        assert script["stamp"](contents) in path.read_text(), "Run python docs/charts.py."


def public_names():
    """Each public function, class and documented member, by its full name."""
    for module in MODULES:
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.ismodule(member):
                continue
            yield f"{module.__name__}.{name}", member
            # The losses' members are listed once, under their base class.
            if inspect.isclass(member) and jaxfit.losses.Loss not in member.__mro__[1:]:
                for title, part in inspect.getmembers(member):
                    function = part.fget if isinstance(part, property) else part
                    is_ours = inspect.isfunction(function) and function.__module__.startswith(
                        "jaxfit"
                    )
                    if title[0] != "_" and is_ours and part.__doc__:
                        yield f"{module.__name__}.{name}.{title}", part


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocstrings")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return {
        page.relative_to(folder).as_posix(): page.read_text() for page in folder.rglob("*.html")
    }


@pytest.mark.slow
def test_the_api_reference_has_every_public_name_and_parameter(site):
    pages = "".join(text for name, text in site.items() if name.startswith("api/"))
    entries = dict(re.findall(r'<h\d id="([\w.]+)"(.*?)(?=<h\d|</article)', pages, re.DOTALL))
    for name, member in public_names():
        assert name in entries
        is_loss = inspect.isclass(member) and jaxfit.losses.Loss in member.__mro__[1:]
        if inspect.isfunction(member) or is_loss or hasattr(member, "get_params") or name in MADE:
            code = "".join(re.findall(r"<pre>(.*?)</pre>", entries[name], re.DOTALL)[:1])
            shown = re.findall(r"\w+", html.unescape(re.sub("<.*?>", "", code)))
            public = [p for p in inspect.signature(member).parameters if not re.match("self$|_", p)]
            assert [word for word in shown if word in public][: len(public)] == public, name
    text = re.sub("<.*?>", "", "".join(entries.values()), flags=re.DOTALL)
    assert re.findall(r"\b_[a-z]\w+", text) == []


@pytest.mark.slow
def test_the_site_loads_nothing_from_the_web(site):
    for name, text in site.items():
        assert re.findall(r'<(?:link|script|img)[^>]*"(?:https?:)?//[^>]*', text) == [], name
