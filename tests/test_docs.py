"""Keeps the manual in step with the code. Where a table is stale, the failure shows the row to paste."""

import json
import re

import attrs
import pytest

from configs import fim, strict
from configs.generation import GenerationOptions
from configs.settings import Settings
from llms.api.app import ENDPOINTS
from llms.cli.main import main
from llms.lsp.commands import Commands
from llms.lsp.controls import Configuration
from llms.serving.metrics import Metrics
from llms.store import families
from tests.support import PROJECT


def page(name):
    return (PROJECT / "docs" / name).read_text()


def first_column(name, heading):
    """The names in the first column of the table with that heading."""
    table = re.search(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", page(name))[1]
    return {each for line in table.splitlines() for each in re.findall(r"`([^`]+)`", line.split("|")[1])}


def row(field):
    low, high = field.metadata["low"], field.metadata["high"]
    limit = (
        ""
        if low is high is None
        else f"≥ {low}"
        if high is None
        else f"≤ {high}"
        if low is None
        else f"{low} to {high}"
    )
    default = "" if field.default in (None, (), {}, "") else f"`{json.dumps(field.default)}`"
    names = ", ".join(f"`{name}`" for name in strict.names_of(field))
    return f"| {names} | {default} | {'64 bits' if field.name == 'seed' else limit} | {field.metadata['summary']} |"


@pytest.mark.parametrize(
    ("name", "heading", "cls"), [("api.md", "Option", GenerationOptions), ("usage.md", "Setting", Settings)]
)
def test_the_table_lists_exactly_the_fields(name, heading, cls):
    table = re.search(rf"(?m)^\| {heading} \| Default .*\n.*\n((?:\|.*\n)+)", page(name))
    assert table[1].splitlines() == [row(field) for field in attrs.fields(cls)]


def own_fields(cls):
    for field in attrs.fields(cls):
        yield field.name
        for kind in strict.members(field.type):
            yield from own_fields(kind) if attrs.has(kind) else ()


def test_every_route_and_each_of_its_own_fields_is_described():
    listed = set(re.findall(r"`((?:GET|POST|DELETE) /\S*)`", page("api.md")))
    others = {f"GET {path}" for path in ("/", "/health", "/livez", "/readyz", "/metrics", "/openapi.json")}
    assert listed == {f"{each.method} {each.route}" for each in ENDPOINTS} | others
    names = {name for each in ENDPOINTS if each.body for name in own_fields(each.body)}
    described = page("api.md") + page("chat.md")
    assert not [name for name in names if not re.search(rf"`[\w.]*\b{name}\b[\w.]*`", described)]


def test_every_command_family_and_alias_is_described():
    assert not [name for name in main.commands if f"`tabstop {name}" not in page("usage.md")]
    names = [name for family in families.built_in() for name in (family.__name__, *family.config.models)]
    assert not [name for name in names if f"`{name}`" not in page("families.md")]


def test_the_table_lists_exactly_the_fim_formats():
    assert first_column("families.md", "`fim_format`") == set(fim.FORMATS)


def test_the_table_lists_exactly_the_metrics():
    listed = {f"tabstop_{name.removesuffix('_total')}" for name in first_column("deploy.md", "`tabstop_…`")}
    assert listed == {each.name for each in Metrics(int, list).collect() if each.name.startswith("tabstop_")}


def test_the_tables_list_the_language_servers_settings_commands_and_flags():
    assert first_column("editors.md", "Setting") == set(attrs.fields_dict(Configuration))
    commands = Commands(*[None] * len(attrs.fields(Commands))).by_name
    assert first_column("language-server.md", "Command") == {*commands, "tabstop.accepted"}
    flags = [each for each in main.commands["lsp"].params if not each.hidden]
    own = {each.opts[0] for each in flags if each.name not in attrs.fields_dict(Settings)}
    assert first_column("editors.md", "Flag") == own | {"--api-key", "--model"}


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\(docs/([\w-]+\.md)\)", (PROJECT / "README.md").read_text().partition("## Manual")[2])
    assert set(linked) == {path.name for path in (PROJECT / "docs").glob("*.md")}


def test_the_example_family_is_short_and_its_hooks_are_named():
    example = (PROJECT / "examples/safe_python.py").read_text()
    hooks = re.findall(r"(?m)^    def (\w+)", example.partition("class SafePython")[2])
    assert [name for name in hooks if f"`{name}`" in page("families.md")] == hooks != []
    assert len(example.splitlines()) < 40


def test_links_and_named_source_files_exist():
    for path in (PROJECT / "README.md", PROJECT / "CHANGELOG.md", *(PROJECT / "docs").glob("*.md")):
        text = path.read_text()
        targets = [path.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
        targets += [PROJECT / name for name in re.findall(r"`((?:llms|configs|tests|deploy|examples)/[\w./-]*)`", text)]
        assert not [target for target in targets if not target.exists()], path
        for link, anchor in re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", text):
            headings = re.findall(r"(?m)^#+ (.*)", (path.parent / link if link else path).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
