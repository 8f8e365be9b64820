"""Every way of building the package gives all of it."""

import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import wheels
from support import ROOT

from tilefarm.workers import software

FOLDERS = sorted(
    path.name
    for path in (ROOT / "tilefarm").iterdir()
    if (ROOT / path.name).is_dir() and path.name != "__pycache__"
)


def checkout(folder, links):
    """A copy of the source. Without `links`, each is a file that holds its target, as in a zip."""
    for name in ("tilefarm", *FOLDERS):
        ignored = shutil.ignore_patterns("__pycache__", *(FOLDERS if name == "tilefarm" else ()))
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    wanted = {
        str(path.relative_to(folder)).removeprefix("tilefarm/")
        for path in folder.glob("*/**/*")
        if path.is_file()
    }
    for name in FOLDERS:
        link = folder / "tilefarm" / name
        if links:
            link.symlink_to(f"../{name}")
        else:
            link.write_text(f"../{name}")
    return {f"tilefarm/{name}" for name in wanted}


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_a_wheel_from_a_checkout_without_links_is_whole(tmp_path):
    wanted = checkout(tmp_path / "source", links=False)
    assert {"tilefarm/workers/emulator/runtime.ll", "tilefarm/py.typed"} < wanted
    assert any(name.startswith("tilefarm/configs/history/") for name in wanted)
    assert contents(wheels.build("build_wheel", tmp_path / "source", tmp_path / "dist")) == wanted


def test_a_wheel_from_the_sdist_is_whole(tmp_path):
    wanted = checkout(tmp_path / "source", links=True)
    with tarfile.open(
        wheels.build("build_sdist", tmp_path / "source", tmp_path / "sdist")
    ) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert contents(wheels.build("build_wheel", unpacked, tmp_path / "dist")) == wanted


@pytest.mark.parametrize("links", [True, False])
def test_an_editable_install_finds_the_source(tmp_path, links):
    checkout(source := tmp_path / "source", links)
    site = wheels.unpack(
        wheels.build("build_editable", source, tmp_path / "dist"), tmp_path / "site"
    )
    code = f"""
import site
site.addsitedir({str(site)!r})
from tilefarm.workers import software
print(software.__file__, software.code())
"""
    done = subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    file, digest = done.stdout.split()
    assert file.startswith(str(source))
    assert digest == software.code()
