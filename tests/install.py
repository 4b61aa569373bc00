"""Build the sdist and the wheel from the last commit, and run the main job from each way of installing them.

python -m tests.install [--real]

Each new environment sees this one's packages, which stands for a user who already has torch. `--real` trains
SmolLM2-135M in place of the tiny model.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests/compatibility/format-1/base"
BUILT_PARTS = ("py.typed", "instep/__init__.pyi", "config/migrating.md", "licenses/LICENSE")
BUILT_PARTS += ("distributed/transport/_channel.abi3.so",)


def call(*words, cwd, stdin=""):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=environment, input=stdin, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def new_environment(folder):
    """Make an environment with links to all that is installed here, except instep, and return its Python."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "instep" not in path.name and path.name != "__pycache__":
            (packages / path.name).symlink_to(path)
    return folder / "bin/python"


def build(scratch):
    call("git", "clone", "--quiet", ROOT, "clone", cwd=scratch)
    venv.create(scratch / "builder", with_pip=True)
    python = scratch / "builder/bin/python"
    call(python, "-m", "pip", "install", "--quiet", "build", cwd=scratch)
    call(python, "-m", "build", "--outdir", "dist", "clone", cwd=scratch)  # the wheel is built from the sdist
    (sdist,), (wheel,) = scratch.glob("dist/*.tar.gz"), scratch.glob("dist/*.whl")
    with tarfile.open(sdist) as sources, zipfile.ZipFile(wheel) as built:
        assert any(name.endswith("/LICENSE") for name in sources.getnames())
        modules = {str(path.relative_to(scratch / "clone/src")) for path in scratch.glob("clone/src/**/*.py")}
        assert modules <= set(built.namelist()), modules - set(built.namelist())
        for part in BUILT_PARTS if sys.platform == "linux" else ():
            assert any(name.endswith(part) for name in built.namelist()), part
    for path in (sdist, wheel):
        print(f"built {path.name}, {path.stat().st_size / 1e3:.0f} kB", flush=True)
    return wheel


def try_out(source, folder, model):
    python, command = new_environment(folder), folder / "bin/instep"
    # A dry run first, since a real one that replaced a linked package would damage this environment.
    install = [python, "-m", "pip", "install", "--quiet", source]
    report = json.loads(call(*install, "--dry-run", "--report", "-", cwd=folder))
    installed = {entry["metadata"]["name"] for entry in report["install"]}
    assert installed == {"instep"}, f"pip would install {installed}"
    call(*install, cwd=folder)
    probe = "import instep, importlib.metadata as m; print(instep.__file__, m.version('torch'))"
    home, torch = call(python, "-c", probe, cwd=folder).split()
    assert Path(home).is_relative_to(folder) and torch == version("torch"), (home, torch)
    assert call(command, "--version", cwd=folder) == call(python, "-m", "instep", "--version", cwd=folder)

    hinted = subprocess.run([command, "sft", "--lora_r", "8"], cwd=folder, text=True, capture_output=True)
    assert "here: --lora-rank" in hinted.stderr, hinted.stderr

    settings = ["--data", ROOT / "examples/questions.jsonl", "--out", "run", "--steps", 2, "--batch-size", 4]
    assert "Finished at step 2" in call(command, "sft", "--model", model, *settings, "--processes", 2, cwd=folder)
    call(command, "chat", "run", "--max-new-tokens", 4, cwd=folder, stdin="Hello\n")
    print(f"from {str(source).replace(str(folder.parent), '...')}: trained and answered, beside torch {torch}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--real", action="store_true")
    model = "HuggingFaceTB/SmolLM2-135M" if parser.parse_args().real else TINY
    with tempfile.TemporaryDirectory(prefix="instep-install-") as name:
        scratch = Path(name).resolve()
        try_out(build(scratch), scratch / "from-wheel", model)
        try_out(f"git+file://{scratch / 'clone'}", scratch / "from-git", model)


if __name__ == "__main__":
    main()
