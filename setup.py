"""Maps the repository's folders to packages, and builds the Cython kernels. The rest is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

# Each of these folders is installed inside `repertory`, so that no module of a user's can hide it.
FOLDERS = ("actors", "configs", "core", "native")
# These are also installed under their own names, without their subfolders, to forward released names.
FORWARDERS = ("actors", "native")
# No -march: kernels.h picks vector instructions at run time. No -ffast-math: NaN must survive.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fwrapv"]
FLAGS += ["-Wno-tautological-compare"]  # A kernel's test for NaN is compiled for integers too.
# The compiled environments draw from NumPy's distributions, which it ships as static libraries.
NUMPY = Path(numpy.__file__).parent
RANDOM = [str(NUMPY / "random/lib/libnpyrandom.a"), str(NUMPY / "_core/lib/libnpymath.a")]

subpackages = [f"{folder}.{name}" for folder in FOLDERS for name in find_packages(folder)]
extensions = [
    Extension(
        ".".join(["repertory", *source.with_suffix("").parts]),
        [str(source)],
        include_dirs=[str(source.parent), numpy.get_include()],
        depends=[str(header) for header in source.parent.glob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS,
        extra_objects=RANDOM if source.parent.name == "envs" else [],
    )
    for source in sorted(Path("native").rglob("*.pyx"))
]
directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
setup(
    packages=["repertory", *(f"repertory.{name}" for name in [*FOLDERS, *subpackages]), *FORWARDERS],
    package_dir={"repertory": "repertory"}
    | {f"repertory.{folder}": folder for folder in FOLDERS}
    | {folder: folder for folder in FORWARDERS},
    ext_modules=cythonize(
        extensions, build_dir="build", include_path=["native", "native/envs"], compiler_directives=directives
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
