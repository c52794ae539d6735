import os
import signal
import sys

from simd.worker.bootstrap.startup import importing


def main() -> None:
    given = dict(os.environ)  # For the script of `simd run`.
    os.environ["SIMD_REGISTER"] = "0"  # Neither the daemon nor its CLI uses the `simd/` ids.
    if sys.argv[1:2] == ["serve"]:  # For its own native libraries, and not in os.environ, which workers are given.
        os.putenv("OPENBLAS_NUM_THREADS", "1")  # Else NumPy starts a spinning thread for each core.
        os.putenv("GRPC_VERBOSITY", given.get("GRPC_VERBOSITY", "ERROR"))
    # An import can swallow a KeyboardInterrupt, and there is nothing to clean up yet.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with importing():
        from simd.cli import app
    signal.signal(signal.SIGINT, handler)
    app(prog_name="simd", obj=given)


if __name__ == "__main__":
    main()
