"""Compiles `.cu` files to cubins with CuPy's NVRTC and a disk cache. Needs no GPU."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from delta_perception.cache import get_cache_directory, write_file_atomically


@dataclass(frozen=True)
class KernelSource:
    """One `extern "C"` kernel of a file, specialised by integer macros."""

    path: Path
    name: str
    macros: tuple[tuple[str, int], ...] = ()

    @classmethod
    def from_file(cls, path: Path, name: str, **macros: int) -> "KernelSource":
        return cls(path, name, tuple(sorted((macro, int(value)) for macro, value in macros.items())))

    def read_headers(self) -> dict[str, str]:
        """Return the text by name of the `.cuh` files in the directories of this module and of `path`."""
        directories = (Path(__file__).parent, self.path.parent)
        paths = [path for directory in directories for path in sorted(directory.glob("*.cuh"))]
        return {path.name: path.read_text(encoding="utf-8") for path in paths}

    def compute_digest(self) -> str:
        """Return a hash of the source text, the headers and the macros."""
        text = repr((self.path.read_text(encoding="utf-8"), self.read_headers(), self.macros))
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def compile_kernel(source: KernelSource, architecture: str) -> bytes:
    """Return the cubin of `source` for an `architecture` such as `sm_87`."""
    from cupy.cuda import nvrtc

    major, minor = nvrtc.getVersion()
    cache_path = (
        get_cache_directory("kernels")
        / f"{source.compute_digest()}-{architecture}-nvrtc{major}.{minor}.cubin"
    )
    if cache_path.exists():
        return cache_path.read_bytes()

    headers = source.read_headers()
    options = [f"-arch={architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in source.macros)]
    program = nvrtc.createProgram(
        source.path.read_text(encoding="utf-8"),
        source.path.name,
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    try:
        nvrtc.compileProgram(program, options)
        cubin: bytes = nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"NVRTC {major}.{minor} cannot compile {source.path.name}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)
    write_file_atomically(cache_path, cubin)
    return cubin
