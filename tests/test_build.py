"""setup.py's choice of a CUDA toolkit, and the names of the libraries that it writes."""

import sys
from pathlib import Path

import pytest
import torch
from setuptools import Distribution
from torch.utils import cpp_extension

import setup
from activations_cuda.dispatch import eager

needs_cuda_wheels = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is None, reason="torch has no CUDA"
)


@pytest.fixture(autouse=True)
def hide_system_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("ACTIVATIONS_CUDA_LIBRARIES", raising=False)


def write_failing_nvcc(toolkit, major_version):
    """An nvcc that reports its version, and rejects every architecture."""
    (nvcc := toolkit / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text(
        f"""#!/bin/sh
case $1 in
  --dryrun) echo '#$ _HERE_={nvcc.parent}\n-D__CUDACC_VER_MAJOR__={major_version}' >&2 ;;
  --version) echo 'release {torch.version.cuda}' ;;
  *) echo "nvcc fatal   : Unsupported gpu architecture 'compute_90'"; exit 1 ;;
esac
"""
    )
    nvcc.chmod(0o755)


def create_build_command(extension):
    command = setup.Build(Distribution({"ext_modules": [extension]}))
    command.ensure_finalized()
    return command


def get_file_name(extension):
    return Path(create_build_command(extension).get_ext_fullpath(extension.name)).name


def test_library_names_do_not_depend_on_the_python_version():
    assert get_file_name(setup.make_cpu_extension("cpu_portable")) == "cpu_portable.abi3.so"


def test_eager_module_has_the_name_that_the_package_loads():
    assert get_file_name(setup.make_eager_extension()) == eager.get_module_path().name


def test_build_continues_if_the_eager_module_does_not_compile(tmp_path, capsys):
    extension = setup.make_eager_extension()
    (source := tmp_path / "module.cpp").write_text("#error this torch changed its headers\n")
    extension.sources = [str(source)]
    command = create_build_command(extension)
    command.build_temp = command.build_lib = str(tmp_path)
    command.run()
    assert "eager calls will run in Python" in capsys.readouterr().out


@needs_cuda_wheels
def test_wheels_supply_nvcc_when_the_system_has_none():
    (toolkit,) = setup.find_cuda_toolkits()
    assert "nvidia" in Path(toolkit).parts


@needs_cuda_wheels
def test_nvcc_of_another_major_version_is_ignored(tmp_path):
    write_failing_nvcc(tmp_path, major_version=9)
    assert str(tmp_path) not in setup.find_cuda_toolkits()


@pytest.mark.slow
@needs_cuda_wheels
def test_wheels_replace_an_nvcc_that_fails_the_trial_build(tmp_path, capsys):
    write_failing_nvcc(tmp_path, setup.get_cuda_major_version())
    assert "nvidia" in Path(setup.select_cuda_toolkit()).parts
    assert "Unsupported gpu architecture 'compute_90'" in capsys.readouterr().out


@pytest.mark.slow
@needs_cuda_wheels
def test_cpu_libraries_are_built_when_no_toolkit_works(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "99.0")
    names = [extension.name.rpartition(".")[2] for extension in setup.make_extensions()]
    assert names == [*setup.INSTRUCTION_SETS, "eager"]
    output = capsys.readouterr().out
    assert "99.0" in output and "will use the Triton kernels" in output


def test_unknown_library_name_is_rejected(monkeypatch):
    monkeypatch.setenv("ACTIVATIONS_CUDA_LIBRARIES", "cpu_portable,gpu")
    with pytest.raises(SystemExit, match="got 'cpu_portable,gpu'"):
        setup.make_extensions()
