"""Installs a copy of the checkout, as users do."""

import shutil
import subprocess
import sys

from tests.integration.commands import ROOT


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True)


def install(route, tmp_path):
    """Returns the folder to put on the path. Each process that imports its rollout actor notes so in `imported-by`."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "work", "runs", "build", "*.egg-info", "__pycache__")
    )
    shutil.copytree(ROOT / "rayrl" / "runs", source / "rayrl" / "runs")
    pip = [sys.executable, "-m", "pip"]
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", ".", cwd=source)
        (package,) = source.glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=source)
        package = f"git+file://{source}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package, cwd=tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"rayrl", "bin"}
    with (site / "rayrl" / "actors" / "rollout.py").open("a") as file:
        file.write(f"\nopen({str(site / 'imported-by')!r}, 'a').write(f'{{os.getpid()}} ')\n")
    return site


def add_clashing_modules(folder):
    for name in ("actors", "learners"):
        (folder / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")
