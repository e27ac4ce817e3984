"""Installs `kernels/` as `fastmsa.kernels`: a top-level `kernels` belongs to Hugging Face."""

from setuptools import find_packages, setup

packages = find_packages(include=["fastmsa", "fastmsa.*"])
setup(
    packages=[*packages, "fastmsa.kernels"],
    package_dir={"fastmsa": "fastmsa", "fastmsa.kernels": "kernels"},
    package_data={"fastmsa": ["py.typed"]},
    include_package_data=False,
)
