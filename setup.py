"""Builds the native extension with CMake. All other metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        source = Path(__file__).parent.resolve()
        build = Path(self.build_temp).resolve()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).parent.resolve(),
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
            "FAITHSUM_CUDA": os.environ.get("FAITHSUM_CUDA", "AUTO").upper(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self.spawn(["cmake", "--fresh", "-GNinja", f"-S{source}", f"-B{build}", *definitions])
        self.spawn(["cmake", "--build", str(build)])


setup(ext_modules=[Extension("faithsum_fast._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
