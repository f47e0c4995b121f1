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
        # The folder outlasts pip's temporary ones, so a later build compiles only what changed. Its CMake cache must
        # go, since it names tools in an isolated environment that pip has deleted.
        build = source / "build" / f"cmake-{self.plat_name}-{sys.implementation.cache_tag}"
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).parent.resolve(),
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
            "FAITHSUM_CUDA": os.environ.get("FAITHSUM_CUDA", "AUTO").upper(),
            "FAITHSUM_OPENMP": os.environ.get("FAITHSUM_OPENMP", "AUTO").upper(),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self.spawn(["cmake", "-GNinja", f"-S{source}", f"-B{build}", *definitions])
        self.spawn(["cmake", "--build", str(build)])


setup(ext_modules=[Extension("faithsum_fast._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
