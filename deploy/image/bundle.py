"""Makes the self-contained folder: this Python, its C library and loader, and the given packages.

    python bundle.py PACKAGES FOLDER

The folder works only at that path, which is written into its programs. They name its own loader, and find libraries
through DT_RPATH, which unlike DT_RUNPATH comes before LD_LIBRARY_PATH. So no variable has to be set or hidden, and
what the folder lacks (the GPU driver's library) is still found in the usual places.
"""

import compileall
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PATCHELF = Path(sys.executable).with_name("patchelf")
PYTHON = Path(sys.executable).resolve()
VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
LAUNCHERS = {"sidecar": "run_sidecar.py", "sidecar-capture": "run_capture.py", "sidecar-install": "run_install.py"}
UNUSED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "dist-packages", "sitecustomize.py", "config-*", "ensurepip", "venv"),
    *("test", "_test*", "_ctypes_test*", "xx*", "_xx*", "idlelib", "lib2to3", "distutils", "pydoc_data"),
    *("tkinter", "_tkinter*", "turtle*", "curses", "_curses*", "readline*", "sqlite3", "_sqlite3*"),
    *("dbm", "_dbm*", "_gdbm*", "nis.*", "_crypt.*", "ossaudiodev*"),
)
# Loaded on demand, or by the GPU driver's library. They must come from the same glibc as libc itself.
GLIBC_PARTS = (
    *("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libgcc_s.so.1"),
    *("libresolv.so.2", "libnss_dns.so.2", "libnss_files.so.2"),
)


def bundle(packages: Path, folder: Path) -> None:
    programs, libraries = folder / "bin", folder / "lib"
    standard = libraries / VERSION
    shutil.copytree(sysconfig.get_path("stdlib"), standard, ignore=UNUSED)
    # NumPy's own tests would be copied into every Pod.
    shutil.copytree(packages, folder / "packages", ignore=lambda at, _: ["bin" if Path(at) == packages else "tests"])
    programs.mkdir()
    shutil.copy(PYTHON, programs / "python3")
    shutil.copy(packages / "bin/py-spy", programs)
    # With this file Python searches these folders alone, and ignores every PYTHON* variable.
    (programs / "python3._pth").write_text(f"{standard}\n{standard / 'lib-dynload'}\n{folder / 'packages'}\n")
    for name, source in LAUNCHERS.items():
        (programs / name).write_text(f"#!{programs / 'python3'} -IB\n{Path(__file__).with_name(source).read_text()}")
        (programs / name).chmod(0o755)

    system = _system_libraries([PYTHON, *_binaries(folder / "packages"), *_binaries(standard)], folder)
    for name, path in system.items():
        shutil.copy(path, libraries / name)
    _copy_licences([PYTHON, *system.values()], folder / "licences")
    loader = libraries / Path(_patchelf("--print-interpreter", PYTHON)).name
    for binary in _binaries(folder):
        _redirect(binary, loader, is_program=binary.parent == programs)

    # Not checked against the sources' times, which a copy changes.
    compileall.compile_dir(folder, quiet=2, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    subprocess.run([programs / "sidecar", "rules", "--test"], check=True)
    # Only a flood of output loads NumPy, so libraries that were redirected wrongly would otherwise show only then.
    subprocess.run([programs / "python3", "-IBc", "import numpy; numpy.arange(9.0).cumsum()"], check=True)


def _binaries(folder: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [path for path in sorted(folder.rglob("*")) if path.is_file() and is_elf(path)]


def _system_libraries(binaries: list[Path], folder: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", *binaries], check=True, capture_output=True, text=True).stdout
    paths = {Path(path) for path in re.findall(r"^\t(?:\S+ => )?(/\S+) \(", listing, re.MULTILINE)}
    found = {path.name: path for path in paths if not path.is_relative_to(folder)}
    if "libc.so.6" not in found:
        sys.exit("The base image must use glibc: the GPU driver's library needs it.")
    parts = (found["libc.so.6"].with_name(name) for name in GLIBC_PARTS)
    return found | {part.name: part for part in parts if part.exists()}


def _redirect(binary: Path, loader: Path, *, is_program: bool) -> None:
    if is_program and _patchelf("--print-interpreter", binary, check=False):
        _patchelf("--set-interpreter", loader, binary)
        _patchelf("--force-rpath", "--set-rpath", loader.parent, binary)
    elif own := _patchelf("--print-rpath", binary, check=False):
        # Any other library inherits the program's DT_RPATH, but one with a path of its own may not.
        relative = [entry for entry in own.split(":") if entry.startswith("$")]
        _patchelf("--force-rpath", "--set-rpath", ":".join([*relative, str(loader.parent)]), binary)


def _patchelf(*words: str | Path, check: bool = True) -> str:
    errors = None if check else subprocess.DEVNULL
    return subprocess.run(
        [PATCHELF, *words], check=check, stdout=subprocess.PIPE, stderr=errors, text=True
    ).stdout.strip()


def _copy_licences(files: list[Path], target: Path) -> None:
    """Those of the Debian packages that the files came from. Python's packages carry their own."""
    target.mkdir()
    if shutil.which("dpkg-query"):
        patterns = [f"*/{path.resolve().name}" for path in files]
        owners = subprocess.run(["dpkg-query", "--search", *patterns], capture_output=True, text=True).stdout
        for package in set(re.findall(r"^([\w.+-]+):", owners, re.MULTILINE)):
            if (notice := Path("/usr/share/doc", package, "copyright")).exists():
                shutil.copy(notice, target / package)


if __name__ == "__main__":
    bundle(*(Path(word).absolute() for word in sys.argv[1:]))
