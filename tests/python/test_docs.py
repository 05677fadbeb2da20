import re
import subprocess
from pathlib import Path

import cuev

ROOT = Path(__file__).parents[2]
SOURCE_SUFFIXES = {".cpp", ".hpp", ".py", ".pml", ".inc"}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    broken = []
    for page in [*ROOT.glob("*.md"), *pages]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in pages if f"(docs/{page.name})" not in prose_of(ROOT / "README.md")] == []


def test_the_crate_and_the_changelog_have_the_projects_version():
    assert f'\nversion = "{cuev.__version__}"\n' in (ROOT / "rust/Cargo.toml").read_text()
    assert f"\n## {cuev.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    for program in ("cuevd", "cuevctl", "cuev-ipc-demo"):
        assert subprocess.check_output([program, "--version"], text=True).split() == [program, cuev.__version__]


def test_every_source_path_in_the_docs_and_comments_exists():
    folders = [
        "bench",
        "client",
        "daemon",
        "driver",
        "examples",
        "proto",
        "python",
        "scripts",
        "support",
        "tests",
        "tools",
    ]
    pattern = rf"(?<![\w/.-])(?:{'|'.join(folders)})/[\w/]+\.(?:[ch]pp|py|sh|pml|inc)\b"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    missing = [
        f"{file.relative_to(ROOT)}: {path}"
        for file in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *sources]
        for path in re.findall(pattern, file.read_text())
        if not (ROOT / path).exists() and file.name != "test_check_includes.py"
    ]
    assert missing == []
