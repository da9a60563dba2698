#!/usr/bin/env python3
"""Installs pagewarp in each supported way, and runs attention with what was installed.

Each way gets a fresh virtual environment, outside the checkout and with no nvcc on the path.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = (3, 10)
MAX_WHEEL_BYTES = 10_000_000
HIDDEN_VARIABLES = ("PYTHON", "PAGEWARP_", "CUDA", "VIRTUAL_ENV")
SMALL_MODEL = ("--query-heads", "2", "--head-dim", "64", "--dtype", "float16", "--arch", "80")


def oldest_and_newest_python() -> list[Path]:
    """Of those on the path and those of pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = {sys.version_info[:2]: Path(sys.executable)}
    for folder in (*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")):
        for python in folder.glob("python3.*"):
            name = re.fullmatch(r"python3\.(\d+)", python.name)
            version = (3, int(name[1]) if name else 0)
            if version >= OLDEST_PYTHON and version not in found and makes_environments(python):
                found[version] = python
    return [found[version] for version in sorted({min(found), max(found)})]


def makes_environments(python: Path) -> bool:
    probe = subprocess.run([python, "-c", "import ensurepip"], capture_output=True, check=False)
    return probe.returncode == 0


def path_without_nvcc(work: Path) -> list[Path]:
    """A folder with nvcc may hold the C++ compiler too, so links to the rest take its place."""
    folders = []
    for folder in map(Path, os.get_exec_path()):
        if (folder.parent / "pyvenv.cfg").exists():
            continue
        if (folder / "nvcc").exists():
            links = Path(tempfile.mkdtemp(prefix="path-", dir=work))
            for program in folder.iterdir():
                if program.name != "nvcc":
                    (links / program.name).symlink_to(program)
            folders.append(links)
        else:
            folders.append(folder)
    return folders


class Environment:
    """A fresh virtual environment, in which commands run as after its activation."""

    def __init__(self, work: Path, python: Path | str = sys.executable) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="venv-", dir=work))
        subprocess.run([python, "-m", "venv", self.folder], check=True)
        path = [self.folder / "bin", *path_without_nvcc(work)]
        self._variables = {
            **{n: v for n, v in os.environ.items() if not n.startswith(HIDDEN_VARIABLES)},
            "PATH": os.pathsep.join(map(str, path)),
            "PAGEWARP_CACHE_DIR": str(self.folder / "kernel-cache"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def run(self, *command: Path | str) -> None:
        subprocess.run(command, check=True, cwd=self.folder, env=self._variables)

    def install(self, *arguments: Path | str) -> None:
        self.run("python", "-m", "pip", "install", "--quiet", "--no-compile", *arguments)

    def check_package(self, expected_folder: Path | None = None) -> None:
        self.install("numpy")
        script = shutil.copy(ROOT / "tools" / "check_installed.py", self.folder)
        self.run("python", script, expected_folder or self.folder)
        self.run("pagewarp", "cache")


class Installs:
    """One method for each way. All start from a copy of the checkout, uncommitted edits too."""

    def __init__(self, work: Path) -> None:
        self._work, self._source = work, work / "source"
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (self._source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self._source / name)

    def wheel(self) -> None:
        builder = Environment(self._work)
        builder.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", self._source)
        (wheel,) = builder.folder.glob("*.whl")
        size = wheel.stat().st_size
        print(f"{wheel.name}: {size / 1e6:.2f} MB")
        if "-py3-none-" not in wheel.name or size >= MAX_WHEEL_BYTES:
            sys.exit(f"the wheel must be for py3-none, and under {MAX_WHEEL_BYTES} bytes")
        for python in oldest_and_newest_python():
            environment = Environment(self._work, python)
            environment.install(f"{wheel}[cu13]")
            environment.check_package()
            environment.run("pagewarp", "precompile", *SMALL_MODEL, "--operation", "append_kv")

    def sdist(self) -> None:
        builder = Environment(self._work)
        builder.install("build")
        builder.run("python", "-m", "build", "--sdist", "--outdir", ".", self._source)
        environment = Environment(self._work)
        environment.install(*builder.folder.glob("*.tar.gz"))
        environment.check_package()

    def git(self) -> None:
        environment = Environment(self._work)
        repository = shutil.copytree(self._source, environment.folder / "repository")
        git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost")
        environment.run(*git, "init", "--quiet")
        environment.run(*git, "add", ".")
        environment.run(*git, "commit", "--quiet", "--no-gpg-sign", "--message=Test")
        environment.install(f"git+{repository.as_uri()}")
        environment.check_package()

    def editable(self) -> None:
        environment = Environment(self._work)
        environment.install("--editable", self._source)
        environment.check_package(self._source)

    def cmake(self) -> None:
        environment = Environment(self._work)
        environment.install("cmake", "ninja")
        prefix = environment.folder / "prefix"
        environment.run("cmake", "-GNinja", "-S", self._source, "-B", "library")
        environment.run("cmake", "--build", "library", "--", "--quiet")
        environment.run("cmake", "--install", "library", "--prefix", prefix)
        shutil.rmtree(environment.folder / "library")
        project = shutil.copytree(self._source / "examples", environment.folder / "project")
        search = (f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON")
        environment.run("cmake", "-GNinja", "-S", project, "-B", "user", *search)
        environment.run("cmake", "--build", "user")
        environment.run("user/attention_example")


WAYS = {name: way for name, way in vars(Installs).items() if not name.startswith("_")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=f"some of {', '.join(WAYS)}; the default is all")
    names = parser.parse_args().ways or list(WAYS)
    if unknown := [name for name in names if name not in WAYS]:
        parser.error(f"{', '.join(unknown)}: the ways are {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory(prefix="pagewarp-install-") as work:
        installs = Installs(Path(work).resolve())
        for name in names:
            print(f"==== {name}", flush=True)
            try:
                WAYS[name](installs)
            except subprocess.CalledProcessError as error:
                sys.exit(f"{name} failed: {error}")
    print(f"Attention ran after each install: {', '.join(names)}")


if __name__ == "__main__":
    main()
