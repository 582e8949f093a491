"""The manual against the code: its commands parse, its links work, and its lists are whole."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

import torchmedic
from torchmedic.catalog.knobs import all_knobs
from torchmedic.catalog.rules import all_rules
from torchmedic.catalog.studies import all_studies, flag_of
from torchmedic.cli.app import app
from torchmedic.kernels.registry import all_kernels
from torchmedic.workloads.shapes import parse_inputs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
CLI = get_command(app)
FLAGS = {
    flag
    for command in (CLI, *CLI.commands.values())
    for parameter in command.params
    for flag in (*parameter.opts, *parameter.secondary_opts)
    if flag.startswith("--")
}
# The manual also names flags of gunicorn, and those of the benchmarks' and examples' scripts.
SCRIPTS = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")]
FOREIGN_FLAGS = {"--preload"} | {
    flag for script in SCRIPTS for flag in re.findall(r'"(--[\w-]+)"', script.read_text("utf-8"))
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    blocks = MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_blocks(page, *languages):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info in languages]


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def commands(page):
    """The words after `torchmedic` in each line of shell, up to a pipe or a redirection."""
    text = "\n".join(code_blocks(page, "sh", "yaml", "console")).replace("\\\n", " ")
    for line in re.findall(r"(?m)(?:^|&& |\$ )\s*torchmedic ([^|>)\n]*)", text):
        yield shlex.split(line, comments=True)


def anchors(page):
    found = tokens(page)
    titles = [found[n + 1].content for n, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def table(page, heading):
    """The rows, by the name in their first cell, of the tables whose first column is `heading`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    rows = "".join(re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text)).splitlines()
    cells = [row.strip("| ").split(" | ") for row in rows]
    return {name: rest for first, *rest in cells for name in re.findall(r"`([^`]+)`", first)}


@each_page
def test_every_command_parses(page):
    for name, *words in commands(page):
        context = CLI.commands[name].make_context(name, words)
        parse_inputs(context.params.get("inputs") or [])


@each_page
def test_every_flag_that_is_named_exists(page):
    ours = [span for span in code_spans(page) if span.startswith(("--", "torchmedic ", "doctor "))]
    named = {flag for span in ours for flag in re.findall(r"--[a-z][\w-]*", span.split(" -- ")[0])}
    assert named - FOREIGN_FLAGS - FLAGS - {"--help"} == set()


def test_every_flag_is_in_the_manual():
    """Those of one study are left to `bench --help`."""
    of_studies = {flag_of(o.name) for study in all_studies().values() for o in study.options}
    spans = " ".join(span for page in PAGES for span in code_spans(page))
    assert FLAGS - of_studies - {"--version"} - set(re.findall(r"--[a-z][\w-]*", spans)) == set()


@each_page
def test_python_and_toml_blocks_parse_and_use_the_public_api(page):
    for block in code_blocks(page, "python"):
        if not block.startswith(">>>"):
            ast.parse(block)
        if page.name != "CONTRIBUTING.md":
            assert set(re.findall(r"torchmedic\.(\w+)\(", block)) <= set(torchmedic.__all__)
    for block in code_blocks(page, "toml"):
        tomllib.loads(block)


@each_page
def test_every_link_leads_somewhere(page):
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_tables_of_knobs_rules_and_kernels_are_the_codes():
    knobs = table("knobs.md", "knob")
    assert knobs.keys() == all_knobs().keys()
    for name, knob in all_knobs().items():
        values = knobs[name][0]
        assert "…" in values or all(f"`{choice}`" in values for choice in knob.choices), name
    assert table("rules.md", "rule").keys() == all_rules().keys()
    kernels = set(code_spans(ROOT / "docs" / "kernels.md"))
    assert {kernel.name for kernel in all_kernels()} <= kernels


def test_the_examples_of_the_contributing_page_pass_the_tests():
    rule, evidence, kernel, operator, case = code_blocks(ROOT / "CONTRIBUTING.md", "python")
    package = Path(shutil.copytree(Path(torchmedic.__file__).parent, "torchmedic"))
    (package / "catalog/rules/dominant_layer.py").write_text(rule)
    (package / "kernels/transposed.py").write_text(kernel)
    for name in ("catalog/test_rules", "kernels/test_registry", "graph/test_operators"):
        shutil.copy(ROOT / f"tests/{name}.py", ".")
    shutil.copy(ROOT / "tests/graph/lowered_calls.py", ".")
    arithmetic = package / "graph/decompose/arithmetic.py"
    additions = {arithmetic: operator, "test_rules.py": evidence, "test_operators.py": case}
    for path, addition in additions.items():
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"\n{addition}")
    # With -m, the copy in the current folder is the one that is imported.
    chosen = "test_registry or (dominant and not row) or addcdiv"
    command = [sys.executable, "-m", "pytest", "-v", "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "names_the_module[dominant-layer] PASSED" in done.stdout
    assert "[addcdiv] PASSED" in done.stdout
