import os


def main() -> None:
    os.environ["SIMD_REGISTER"] = "0"  # Neither the daemon nor its CLI uses the `simd/` ids.
    from simd.cli import app

    app(prog_name="simd")


if __name__ == "__main__":
    main()
