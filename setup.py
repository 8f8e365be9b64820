"""Maps the top-level folders into the package `tilefarm`. All else is in pyproject.toml.

The symbolic links in tilefarm/ do the same for a checkout, but a zip or some settings of git turn
them into text files, so the build does not go through them.
"""

from setuptools import find_namespace_packages, setup

FOLDERS = ["codegen", "configs", "dashboards", "results", "tuner", "workers"]


def packages_in(folder: str, package: str, skipped: list[str]) -> list[str]:
    found = find_namespace_packages(folder)
    return [package, *(f"{package}.{name}" for name in found if name.split(".")[0] not in skipped)]


setup(
    packages=[
        *packages_in("tilefarm", "tilefarm", FOLDERS),
        *(name for each in FOLDERS for name in packages_in(each, f"tilefarm.{each}", [])),
    ],
    package_dir={"tilefarm": "tilefarm", **{f"tilefarm.{each}": each for each in FOLDERS}},
    package_data={"": ["*"]},
    exclude_package_data={"tilefarm": FOLDERS},
)
