"""Everyday tools write on one mount and read on the other, as they would on a local disk."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.fuse.random_names import snapshot


def shell(script, *tools, **paths):
    """Runs it with the paths as variables, and returns its output."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"install {' and '.join(missing)}")
    env = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "LC_ALL": "C"}
    env |= {name: str(path) for name, path in paths.items()}
    done = subprocess.run(["sh", "-ec", script], env=env, cwd="/", capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


@pytest.fixture
def tree(tmp_path):
    """One of everything that an archiver keeps."""
    script = """
        mkdir -p "$T/deep/er" "$T/empty"; cd "$T"
        seq 200000 > large; echo text > 'deep/a name'; : > "$(printf 'not\\377utf8')"
        echo tool > deep/er/tool; chmod 4755 deep/er/tool; echo fixed > fixed; chmod 444 fixed
        ln large deep/again; ln -s ../large deep/link; ln -s nowhere dangling; mkfifo fifo
        truncate -s 3M sparse; echo end >> sparse
        find . -exec touch -h -d '2001-02-03 04:05:06.123456789' {} +
    """
    shell(script, T=tmp_path / "tree")
    os.setxattr(tmp_path / "tree/large", "user.origin", b"a test")
    return tmp_path / "tree"


@pytest.mark.parametrize(
    "script",
    [
        'cp -a "$FROM" "$TO"',
        'rsync -aHXS "$FROM/" "$TO"',
        'mkdir "$TO"; tar -C "$FROM" -cS --format=pax --xattrs . | tar -C "$TO" -xp --xattrs',
    ],
    ids=["cp", "rsync", "tar"],
)
def test_a_tree_that_is_copied_in_and_out_keeps_everything(a, b, tree, tmp_path, script):
    shell(script, "rsync", FROM=tree, TO=a / "copy")
    shell(script, FROM=b / "copy", TO=tmp_path / "back")
    listing = r'cd "$T"; find . -printf "%p %y %m %n %T@ %l\n" | sort; cat large sparse | cksum'
    for copy in (b / "copy", tmp_path / "back"):
        assert snapshot(bytes(copy)) == snapshot(bytes(tree))
        assert shell(listing, T=copy) == shell(listing, T=tree)


def test_git_commits_and_packs_on_one_mount_and_checks_and_clones_on_the_other(a, b, tmp_path):
    script = """
        export GIT_AUTHOR_DATE='1000000000 +0000' GIT_COMMITTER_DATE='1000000000 +0000'
        commit() { git add -A; git -c user.name=n -c user.email=e@example.org commit -qm "$1"; }
        git init -q --template= -b main "$A/repo"
        cd "$A/repo"; seq 1000 > numbers; ln -s numbers link; commit first
        cd "$B/repo"; git status --short; sed -i s/7/8/ numbers; commit second
        cd "$A/repo"; git status --short; git gc -q
        cd "$B/repo"; git fsck --strict; git clone -q --template= . ../clone
        cd "$A/clone"; git status --short; git log --stat; cksum link
    """
    assert shell(script, "git", A=a, B=b) == shell(script, A=tmp_path, B=tmp_path)


def test_make_rebuilds_just_what_was_edited_on_the_other_mount(a, b, tmp_path):
    script = """
        cd "$A"
        echo 'int puts(const char *); char *word(void); int main() { puts(word()); }' > main.c
        echo 'char *word(void) { return "first"; }' > word.c
        echo 'main: main.o word.o' > Makefile
        make CC=gcc; "$B/main"
        cd "$B"; make -q; sed -i s/first/later/ word.c
        cd "$A"; make CC=gcc; "$B/main"
    """
    assert shell(script, "make", "gcc", A=a, B=b) == shell(script, A=tmp_path, B=tmp_path)


def test_a_virtual_environment_made_on_one_mount_runs_from_the_other(a, b, tmp_path):
    wheel = tmp_path / "greeting-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as package:
        for name, content in {
            "greeting.py": "def main(): print(__file__)",
            "greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
            "greeting-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "greeting-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
            "greeting-1.dist-info/RECORD": "",
        }.items():
            package.writestr(name, content)
    script = """
        "$PYTHON" -m venv --without-pip "$A/venv"
        "$PYTHON" -m pip --python "$A/venv" install -q --no-index --no-cache-dir "$WHEEL"
        "$B/venv/bin/python" "$B/venv/bin/greet"
    """
    assert shell(script, A=a, B=b, WHEEL=wheel).startswith(bytes(b / "venv/lib"))


def test_a_cache_of_blobs_and_links_like_hugging_faces_is_shared(a, b):
    script = """
        cd "$A"; mkdir -p blobs snapshots/1 refs
        seq 5000 > blobs/x.incomplete; test ! -e "$B/snapshots/1/weights"
        seq 5001 9000 >> "$B/blobs/x.incomplete"; mv blobs/x.incomplete blobs/x
        ln -s ../../blobs/x snapshots/1/weights; printf 1 > refs/main
        cat "$B/snapshots/$(cat "$B/refs/main")/weights"
    """
    assert shell(script, A=a, B=b) == shell("seq 9000")


def test_fio_verifies_on_one_mount_what_it_wrote_on_the_other(a, b, tmp_path):
    script = """
        cd "$T"
        run() {
            fio --verify=crc32c --verify_fatal=1 --size=8m --minimal "$@" \
                --name=stream --rw=write --bs=1m \
                --name=scattered --rw=randwrite --bsrange=512-128k \
                --name=direct --rw=randwrite --bs=64k --direct=1 --ioengine=libaio --iodepth=8 \
                --name=mapped --rw=randwrite --bs=16k --ioengine=mmap --end_fsync=1
        }
        run --directory="$A" --do_verify=0 > /dev/null
        run --directory="$B" --verify_only
    """
    # The fifth and sixth fields are a job's error, and the KiB that it read.
    jobs = [line.split(b";") for line in shell(script, "fio", A=a, B=b, T=tmp_path).splitlines()]
    assert [(int(job[4]), int(job[5]) > 4096) for job in jobs] == [(0, True)] * 4
