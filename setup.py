"""The pip build: compiles the ROS messages and installs the data files that ROS's tools expect.

colcon never runs this file.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "delta_perception"
MESSAGE_PACKAGES = {PACKAGE: Path(), **{path.name: path for path in Path("msg/standard").glob("*_msgs")}}
# pyproject.toml requires the generators only where ROS has wheels. Only the nodes depend on them.
ROS_GENERATORS = find_spec("ament_package")


def list_data_files():
    directories = [Path("config"), Path("launch"), Path("msg"), *Path("msg/standard").glob("*/msg")]
    files = [Path("package.xml"), *(path for directory in directories for path in directory.glob("*.*"))]
    return [
        *((f"share/{PACKAGE}/{path.parent}", [str(path)]) for path in sorted(files)),
        (f"lib/{PACKAGE}", sorted(map(str, Path("scripts").iterdir()))),
    ]


class BuildMessages(build_ext):
    def run(self):
        build_root = Path(self.build_temp).resolve()
        # CMake's cache would refer to a deleted build environment.
        shutil.rmtree(build_root, ignore_errors=True)
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda package: self.compile_package(package, build_root / package), MESSAGE_PACKAGES
                )
            )
        for package in MESSAGE_PACKAGES:
            self.collect_outputs(package, build_root / package)
        marker = build_root / "index" / PACKAGE
        marker.parent.mkdir()
        marker.touch()
        self.add_data_files("share/ament_index/resource_index/packages", [marker])

    def compile_package(self, package, build_directory):
        ros_prefix = str(Path(ROS_GENERATORS.origin).parents[4])
        environment = {**os.environ, "AMENT_PREFIX_PATH": ros_prefix, "CMAKE_PREFIX_PATH": ros_prefix}
        options = {
            "PACKAGE": package,
            "PACKAGE_DIRECTORY": MESSAGE_PACKAGES[package].resolve(),
            "BUILD_TESTING": "OFF",
            "CMAKE_C_FLAGS": "-O1",
            "CMAKE_CXX_FLAGS": "-O1",
            "Python3_EXECUTABLE": sys.executable,
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        for arguments in (
            ["-S", "cmake/pip", "-B", build_directory, "-G", "Ninja", "-Wno-dev", *definitions],
            ["--build", build_directory, "--target", "for_rclpy"],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)

    def collect_outputs(self, package, build_directory):
        # In an editable install the generated code goes to site-packages, and the checkout stays clean.
        editable_root = self.get_finalized_command("install").install_platlib
        shutil.copytree(
            build_directory / "rosidl_generator_py" / package,
            Path(editable_root if self.editable_mode else self.build_lib) / package,
            ignore=self.build_ignore_filter(package, build_directory / "rosidl_generator_py" / package),
            dirs_exist_ok=True,
        )
        self.add_data_files("lib", build_directory.glob("*.so"))

    @staticmethod
    def build_ignore_filter(package, generated_directory):
        """Return a `copytree` filter for C sources and for rosidl's empty `delta_perception/__init__.py`."""

        def select_ignored_names(directory, names):
            is_package_root = package == PACKAGE and Path(directory) == generated_directory
            return [
                name for name in names if name.endswith(".c") or (is_package_root and name == "__init__.py")
            ]

        return select_ignored_names

    def add_data_files(self, directory, paths):
        self.distribution.data_files.append((directory, [os.path.relpath(path) for path in paths]))

    def get_outputs(self):
        return []

    def get_output_mapping(self):
        return {}


class DistributionWithData(Distribution):
    def has_data(self):
        """setuptools calls this, not `has_data_files`, before it adds data files to an editable install."""
        return True


setup(
    version=ElementTree.parse("package.xml").findtext("version"),
    distclass=DistributionWithData,
    cmdclass={"build_ext": BuildMessages},
    ext_modules=[Extension("messages", sources=[])] if ROS_GENERATORS else [],
    data_files=list_data_files(),
)
