"""The PTX that is shipped. These need the ptx extra."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import pytest

from jaxfit._kernels.gpu import build

pytestmark = pytest.mark.slow


def test_it_matches_its_source():
    # NVRTC leaves its thread in the ASCII locale, in which later tests could not read UTF-8 files.
    with ThreadPoolExecutor(1) as pool:
        is_current = pool.submit(build.compiled).result() == build.PTX.read_text()
    assert is_current, "Run python -m jaxfit._kernels.gpu.build"


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_ptxas_accepts_it_without_spills(target, tmp_path):
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = ptxas, "-v", "-Werror", f"-arch={target}", build.PTX, "-o", tmp_path / "kernels.cubin"
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert frames == [("0", "0")] * build.PTX.read_text().count(".entry ")
