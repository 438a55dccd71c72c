import re
from pathlib import Path

from rayrl.cli.manual import current_pages
from rayrl.config.options import all_options, is_section

DOCS = Path(__file__).parents[3] / "docs"


def test_the_generated_pages_are_current():
    for path, page in current_pages(DOCS).items():
        assert path.read_text(encoding="utf-8") == page, "run: python -m rayrl.cli.manual"
    assert all(f"`{key}`" in (DOCS / "options.md").read_text(encoding="utf-8") for key in all_options())


def test_the_migration_page_names_only_real_options():
    page = (DOCS / "migration.md").read_text(encoding="utf-8")
    verl = page.partition("## verl")[2].partition("\n## ")[0]
    others = page.replace(verl, "")
    lines = [*others.splitlines(), *(line.split("|", 2)[-1] for line in verl.splitlines())]
    ours = "\n".join(line.split("|", 3)[-1] if line.count("|") == 5 else line for line in lines)  # less OpenRLHF's
    named = {key for key, section in re.findall(r"[`-]((\w+)\.\w+)", ours) if is_section(section)}
    assert len(named) > 40
    assert named <= set(all_options())
