import stat


def modes(daemon):
    names = (".", "token", "run", "run/simd.sock", "scratch")
    return [stat.S_IMODE((daemon.state_dir / name).stat().st_mode) for name in names]


def test_the_group_reaches_the_token_and_socket_only_when_asked_and_others_never(start_daemon):
    daemon = start_daemon()
    assert modes(daemon) == [0o700, 0o600, 0o700, 0o600, 0o700]
    daemon.stop()
    daemon.write_config({"server": {"group_access": True}})
    daemon.start()
    assert modes(daemon) == [0o710, 0o640, 0o710, 0o660, 0o700]
