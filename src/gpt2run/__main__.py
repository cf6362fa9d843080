"""The `gpt2run` command's entry point, also as `python -m gpt2run`."""

import sys


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments[:1] == ["serve"] and not {"-h", "--help"} & set(arguments):
            from gpt2run.server.head_start import launch_early

            launch_early()
        from gpt2run import cli
    except KeyboardInterrupt:  # click handles those that come later
        raise SystemExit("Aborted!") from None
    cli.main(arguments)


if __name__ == "__main__":
    main()
