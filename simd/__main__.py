import os
import signal

from simd.worker.bootstrap.startup import importing


def main() -> None:
    os.environ["SIMD_REGISTER"] = "0"  # Neither the daemon nor its CLI uses the `simd/` ids.
    # An import can swallow a KeyboardInterrupt, and there is nothing to clean up yet.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with importing():
        from simd.cli import app
    signal.signal(signal.SIGINT, handler)
    app(prog_name="simd")


if __name__ == "__main__":
    main()
