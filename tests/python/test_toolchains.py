"""Builds with GCC as other distributions package it. A folder given with -B stands for theirs."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux"
)

PROJECT = f"""
cmake_minimum_required(VERSION 3.21)
project(sample CXX)
include("{Path(__file__).parents[2] / "cmake/runtimes.cmake"}")
add_library(sample MODULE sample.cpp)
tightkv_prefer_static_libstdcxx(sample)
tightkv_find_libgomp(libgomp)
install(PROGRAMS ${{libgomp}} DESTINATION . RENAME libgomp.so.1)
install(TARGETS sample DESTINATION .)
"""
SOURCE = """
#include <string>
extern "C" int digits(int number) { return std::to_string(number).append("").size(); }
"""


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def systems(name):
    return Path(output_of("g++", f"-print-file-name={name}")).resolve()


@pytest.fixture
def toolchain(tmp_path):
    (tmp_path / "gcc").mkdir()
    return tmp_path / "gcc"


@pytest.fixture
def install(tmp_path, toolchain):
    def build_and_install():
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        (tmp_path / "sample.cpp").write_text(SOURCE)
        compiler = "-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_CXX_FLAGS=-B{toolchain}"
        output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", *compiler)
        output_of("cmake", "--build", tmp_path / "build")
        output_of("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "installed")
        return tmp_path / "installed"

    return build_and_install


def test_the_bundled_openmp_is_a_library_where_gccs_is_a_linker_script(toolchain, install):
    (toolchain / "libgomp.so").write_text(f"INPUT ( {systems('libgomp.so.1')} )\n")
    bundled = install() / "libgomp.so.1"
    assert not bundled.is_symlink()
    assert "Library soname: [libgomp.so.1]" in output_of("readelf", "--dynamic", bundled)


@pytest.mark.parametrize("has_archive", [True, False])
def test_libstdcxx_is_linked_statically_only_where_it_can_be(toolchain, install, has_archive):
    if not has_archive:
        (toolchain / "libstdc++.a").write_text("INPUT ( -lnot_installed )\n")
        (toolchain / "libstdc++.so").symlink_to(systems("libstdc++.so.6"))
    elif not systems("libstdc++.a").is_file():
        pytest.skip("this system has no libstdc++.a")
    module = install() / "libsample.so"
    assert ("[libstdc++.so.6]" in output_of("readelf", "--dynamic", module)) != has_archive
    assert ctypes.CDLL(str(module)).digits(1234) == 4
