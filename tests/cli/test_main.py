import os
import signal
import socket
import subprocess
import sys

import pytest

from emberfs.cli.text import parse_size, show_name, show_size
from emberfs.errors import SetupError
from tests.cli.shell import one_line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stats"], "no such command"),
        (["up"], "see `emberfs up --help`"),
        (["up", "c", "--storage", "\x1b[2J"], "--storage"),
        (["mount", "m", "--cache-seconds", "nan"], "invalid value for '--cache-seconds'"),
        (["serve", "manager", "--data-dir", "m"], "needs a token"),
        (["serve", "manager", "--data-dir", "m", "--token", "sécret"], "printable ASCII"),
        (["status", "--cluster", "localhost"], "not a cluster URL"),
        (["ls"], "no local cluster is running"),
    ],
)
def test_a_mistake_gets_one_line(shell, arguments, cause):
    assert cause in shell.refuses(*arguments)


def test_help_lists_the_commands_without_loading_the_services():
    command = [sys.executable, "-X", "importtime", "-m", "emberfs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"up", "serve", "cp", "bench"} <= set(done.stdout.split())
    assert not {"grpc", "lmdb", "numpy"} & set(done.stderr.split())


def test_a_closed_pipe_gets_one_line(shell):
    reader, writer = os.pipe()
    os.close(reader)
    assert "closed the pipe" in shell.refuses("--version", stdout=writer)
    os.close(writer)


@pytest.mark.parametrize("command", ["status", "ls"])
def test_ctrl_c_gets_one_line(shell, command):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"ember://127.0.0.1:{silent.getsockname()[1]}"
        process = shell.start(command, "--cluster", url, "--token", "any")
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert "interrupted" in one_line(process.communicate()[1].decode())
    assert process.returncode == 130


def test_sizes_count_in_powers_of_1024():
    assert [parse_size(each) for each in ("7", "512MiB", "2G", " 1.5 gb ")] == [
        7,
        512 << 20,
        2 << 30,
        3 << 29,
    ]
    assert [show_size(each) for each in (0, 1023, 1024, 3 << 29)] == [
        "0 B",
        "1023 B",
        "1 KiB",
        "1.5 GiB",
    ]
    for text in ("", "0", "-1G", "1e9", "1,5G", "nan", "9999999P"):
        with pytest.raises(SetupError):
            parse_size(text)


def test_a_name_cannot_steer_the_terminal_or_pass_for_another():
    assert show_name(b"caf\xc3\xa9 [red]") == "café [red]"
    assert show_name(b"\x1b[2J\n\xff\xc2\x9b\xe2\x80\xae") == r"\x1b[2J\n\xff\u009b\u202e"
    assert show_name("a\\n") != show_name("a\n")
