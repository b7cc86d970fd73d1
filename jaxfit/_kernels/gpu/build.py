"""`python -m jaxfit._kernels.gpu.build` compiles the CUDA source to `kernels.ptx`.

It needs the `ptx` extra, which pins the compiler: the same source must give the same text, and a
driver refuses PTX from a newer toolkit than its own.
"""

import ctypes
from importlib.metadata import distribution
from pathlib import Path

PTX = Path(__file__).with_name("kernels.ptx")
# Fused multiply-adds are off, since they would round differently from the same source on a CPU.
_OPTIONS = b"-arch=compute_80", b"-std=c++17", b"-default-device", b"-fmad=false"


def compiled() -> str:
    """Compile `kernels.cu` with NVRTC, and give the PTX. A warning counts as an error."""
    folder = Path(str(distribution("nvidia-cuda-nvrtc-cu12").locate_file("nvidia/cuda_nvrtc/lib")))
    nvrtc, program = ctypes.CDLL(str(folder / "libnvrtc.so.12")), ctypes.c_void_p()

    def strings(values: list[bytes]) -> ctypes.Array:
        return (ctypes.c_char_p * len(values))(*values)

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    source, options = PTX.with_suffix(".cu").read_bytes(), [*_OPTIONS, b"-I" + bytes(PTX.parent)]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)) or text("ProgramLog"):
        raise RuntimeError(text("ProgramLog"))
    return text("PTX")


if __name__ == "__main__":
    PTX.write_text(compiled())
