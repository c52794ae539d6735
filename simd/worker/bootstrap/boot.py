"""Run by path, as `python boot.py CODE_FOLDER MODULE ARGS...`, in an interpreter that need not have simd."""

import importlib
import importlib.util
import sys


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def main() -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(sys.executable + " is too old: simd's workers need Python 3.8 or later")
    sys.path[0] = sys.argv[1]
    needs = {"numpy": ["numpy"], "protobuf": ["google.protobuf"], "gymnasium": ["gymnasium", "gym"]}
    missing = [package for package, modules in needs.items() if not any(map(_installed, modules))]
    if missing:
        sys.exit(f"a worker needs {', '.join(missing)}. Run: {sys.executable} -m pip install {' '.join(missing)}")
    module, arguments = sys.argv[2], sys.argv[3:]
    del sys.argv[1:]  # Some envs parse the command line as they are imported.
    from simd.worker.bootstrap.startup import importing

    with importing():
        program = importlib.import_module(module)
    program.main(*arguments)


if __name__ == "__main__":
    main()
