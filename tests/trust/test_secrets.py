"""Where tokens are read from, and where they must never show."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import wait_until


def without_token(cluster, **variables):
    view = copy.copy(cluster)
    view.env = cluster.env | {"EMBERFS_TOKEN": "", "XDG_STATE_HOME": "/nonexistent"} | variables
    return view


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_people_save_it(cluster, tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"\r\n{cluster.token} \r\n".encode(encoding))
    without_token(cluster, EMBERFS_TOKEN_FILE=str(tmp_path / "token")).run("stat", "/")


def test_a_flag_beats_a_variable_whichever_names_a_file(cluster, tmp_path):
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    right.write_text(cluster.token)
    wrong.write_text("wrong")
    without_token(cluster, EMBERFS_TOKEN="wrong").run("stat", "/", "--token-file", right)
    without_token(cluster, EMBERFS_TOKEN_FILE=str(wrong)).run("stat", "/", "--token", cluster.token)
    done = cluster.run("stat", "/", "--token-file", wrong, check=False)
    assert "refused the token" in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "cannot read"), ("\n", "empty"), ("a\nb", "line")]
)
def test_an_unusable_token_file_is_named(cluster, tmp_path, text, cause):
    if text:
        (tmp_path / "token").write_text(text)
    done = cluster.run("stat", "/", "--token-file", tmp_path / "token", check=False)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert str(tmp_path / "token") in line


def test_a_token_given_in_the_wrong_place_is_not_repeated(cluster, tokens):
    for token in cluster.token, tokens.bob:
        for arguments in ["--token-file", token], [token]:
            done = cluster.run("status", *arguments, check=False)
            assert done.returncode
            assert token[-20:] not in done.stderr


@pytest.mark.parametrize("spelling", [["--token", "s3cret-token"], ["--token=s3cret-token"]])
def test_secrets_given_as_flags_leave_the_process_list(cluster, tmp_path, spelling):
    engine = f"postgresql://ember:s3cret-password@/ember?host={tmp_path}"
    command = [sys.executable, "-m", "emberfs", "serve", "manager", "--listen", "127.0.0.1:0"]
    log = tmp_path / "log"
    with log.open("w") as file:
        service = subprocess.Popen(
            [*command, *spelling, "--engine", engine], env=cluster.env, stderr=file
        )
    try:
        wait_until(lambda: "waiting for" in log.read_text(), "it waits for its engine")
        shown = Path(f"/proc/{service.pid}/cmdline").read_text()
    finally:
        service.kill()
        service.wait()
    assert "--listen\x00127.0.0.1:0" in shown
    assert "s3cret" not in shown + log.read_text()


def test_no_token_reaches_a_log_a_command_line_or_the_status(cluster, tokens):
    without_token(cluster, EMBERFS_TOKEN=tokens.bob).run("fsck", check=False)
    refusal = without_token(cluster, EMBERFS_TOKEN=tokens.bob + "x").run("ls", "/", check=False)
    logs = list((cluster.directory / "logs").iterdir())
    lines = [Path(f"/proc/{each['pid']}/cmdline") for each in cluster.status()["services"]]
    assert logs
    shown = "".join(path.read_text() for path in logs + lines)
    shown += refusal.stderr + str(cluster.status()) + cluster.run("token", "list").stdout
    assert cluster.token not in shown
    assert tokens.bob.rpartition(".")[2] not in shown
