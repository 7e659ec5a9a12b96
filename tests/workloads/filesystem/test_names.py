"""Listing, moving and removing."""

from pathlib import Path

import pytest


def tree(ember, folder):
    return {p.removeprefix(f"{folder}/"): d for p, d in ember.cat(folder, recursive=True).items()}


def test_listings_show_other_clients_changes_at_once(ember, folder, cluster):
    assert ember.ls(folder) == [] and not ember.exists(f"{folder}/a")
    with cluster.connect() as client:
        for data in (b"1", b"22"):
            client.write_files({f"{folder}/a": data})
            assert [each["size"] for each in ember.ls(folder)] == [len(data)]
            assert ember.size(f"{folder}/a") == len(data)


@pytest.mark.parametrize("name", ["a b%20#c", "数据 é", "x:1", "a[1]", "what?", "*"])
def test_names_stay_as_they_are(ember, folder, name):
    ember.pipe({f"ember://{folder}/{name}": b"mine", f"{folder}/a1": b"", f"{folder}/whats": b""})
    assert ember.cat(f"{folder}/{name}") == b"mine"
    ember.mv(f"{folder}/{name}", f"{folder}/moved")
    ember.mv(f"{folder}/moved", f"{folder}/{name}")
    assert tree(ember, folder)[name] == b"mine"
    ember.rm(f"{folder}/{name}")
    assert set(tree(ember, folder)) == {"a1", "whats"}


@pytest.mark.parametrize(
    ("source", "target", "moved"),
    [
        ("d/a", "d/b", {"d/b": "d/a"}),
        ("d/a", "new/deep/a", {"new/deep/a": "d/a"}),
        ("d/a", "e", {"e/a": "d/a"}),
        ("d/a", "new/", {"new/a": "d/a"}),
        ("d/s", "new", {"new/a": "d/s/a"}),
        ("d/s", "e", {"e/s/a": "d/s/a"}),
        ("d/s", "d/s", {}),
        ("d/[a]", "new", {"new/a": "d/a"}),
        ("d/*", "e", {"e/a": "d/a", "e/b": "d/b", "e/s/a": "d/s/a"}),
        ("d/**/a", "e", {"e/a": "d/a", "e/s/a": "d/s/a"}),
        (["d/b", "d/s/a"], "e", {"e/b": "d/b", "e/a": "d/s/a"}),
        (["d/a", "d/b"], ["x", "y"], {"x": "d/a", "y": "d/b"}),
    ],
)
def test_move_renames(ember, folder, source, target, moved):
    def within(names):
        return f"{folder}/{names}" if isinstance(names, str) else list(map(within, names))

    def inodes():
        found = ember.find(folder, detail=True)
        return {path.removeprefix(f"{folder}/"): info["ino"] for path, info in found.items()}

    ember.pipe(dict.fromkeys(within(["d/a", "d/b", "d/s/a", "e/kept"]), b""))
    before = inodes()
    ember.mv(within(source), within(target), recursive=True)
    stayed = {name: inode for name, inode in before.items() if name not in moved.values()}
    assert inodes() == stayed | {new: before[old] for new, old in moved.items()}


def test_a_directory_in_a_list_moves_as_it_does_alone(ember, folder):
    ember.pipe({f"{folder}/d/x": b"1", f"{folder}/y": b"2"})
    ember.mv([f"{folder}/d", f"{folder}/y"], f"{folder}/e")
    assert tree(ember, folder) == {"e/d/x": b"1", "e/y": b"2"}


def test_refused_move_changes_nothing(ember, folder):
    ember.pipe({f"{folder}/a/x": b"1", f"{folder}/b/x": b"2"})
    with pytest.raises(ValueError, match="2 files would become"):
        ember.mv([f"{folder}/a/x", f"{folder}/b/x"], f"{folder}/c")
    with pytest.raises(FileNotFoundError):
        ember.mv(f"{folder}/absent", f"{folder}/c/x")
    assert tree(ember, folder) == {"a/x": b"1", "b/x": b"2"} and not ember.exists(f"{folder}/c")


def test_remove_takes_all_it_can_and_reports_the_rest(ember, folder):
    files = [f"{folder}/{number}" for number in range(100)]
    ember.pipe(dict.fromkeys([*files, f"{folder}/d/top", f"{folder}/d/s/deep"], b""))
    with pytest.raises(FileNotFoundError, match="absent"):
        ember.rm([f"{folder}/absent", *files])
    with pytest.raises(IsADirectoryError):
        ember.rm(f"{folder}/d")
    ember.rm(f"{folder}/d", recursive=True, maxdepth=1)
    assert list(tree(ember, folder)) == ["d/s/deep"]
    ember.rm([f"{folder}/d", f"{folder}/d/s/deep"], recursive=True)
    assert ember.ls(folder) == []


def test_links_to_directories_are_not_followed_down(ember, folder, cluster):
    ember.pipe(f"{folder}/kept/file", b"data")
    ember.mkdir(links := f"{folder}/links")
    with cluster.connect() as client:
        for name, target in {"up": "..", "file": "../kept/file", "broken": "absent"}.items():
            client.symlink(target, f"{links}/{name}")
    assert [each["type"] for each in ember.ls(links)] == ["link", "file", "link"]
    assert ember.info(f"{links}/up")["type"] == "directory"
    assert len(ember.find(links)) == 3 and ember.size(f"{links}/file") == 4
    ember.rm(f"{links}/up", recursive=True)
    ember.rm(links, recursive=True)
    assert tree(ember, folder) == {"kept/file": b"data"}


def test_touch_can_keep_the_contents(ember, folder):
    ember.pipe(path := f"{folder}/a", b"data")
    before = ember.modified(path)
    ember.touch(path, truncate=False)
    ember.touch(f"{folder}/b", truncate=False)
    assert ember.modified(path) > before and tree(ember, folder) == {"a": b"data", "b": b""}


def test_remove_to_a_depth_takes_only_what_was_named(ember, folder, cluster):
    ember.pipe({f"{folder}/{name}": b"" for name in ("a[1]/x", "a1/x", "kept/x")})
    with cluster.connect() as client:
        client.symlink("kept", f"{folder}/link")
    ember.rm([f"{folder}/a[1]", f"{folder}/link"], recursive=True, maxdepth=1)
    assert set(tree(ember, folder)) == {"a1/x", "kept/x"}
    with pytest.raises(OSError, match="the root cannot be removed"):
        ember.rm("", recursive=True, maxdepth=1)


def test_a_pattern_stays_within_a_directory_that_has_brackets(ember, folder):
    ember.pipe({f"{folder}/run[1]/s/a.tmp": b"", f"{folder}/run1/s/a.tmp": b""})
    assert ember.glob(f"{folder}/run[1]/**/*.tmp") == [f"{folder}/run[1]/s/a.tmp"]
    assert ember.glob(f"{folder}/run[12]/s/*") == [f"{folder}/run1/s/a.tmp"]
    ember.rm(f"{folder}/run[1]/s/*.tmp")
    assert set(tree(ember, folder)) == {"run1/s/a.tmp"}


def test_a_move_does_not_replace_a_source_before_its_turn(ember, folder):
    a, b, c = (f"{folder}/{name}" for name in "abc")
    ember.pipe({a: b"1", b: b"2"})
    for targets in ([b, a], [b, c]):
        with pytest.raises(ValueError, match="before its own turn"):
            ember.mv([a, b], targets)
    ember.mv([b, a], [c, b])
    assert tree(ember, folder) == {"b": b"1", "c": b"2"}


@pytest.mark.parametrize("name", ["d", "d[1]"])
def test_a_tree_named_by_a_path_object_keeps_its_shape(ember, folder, tmp_path, name):
    files = {"a": b"1", "s/a": b"2"}
    ember.pipe({f"{folder}/{name}/{each}": data for each, data in files.items()})
    ember.pipe(f"{folder}/d1/other", b"")
    ember.copy(Path(folder, name), Path(folder, "copy", name), recursive=True)
    ember.get(Path(folder, "copy", name), tmp_path, recursive=True)
    ember.put(tmp_path / name, Path(folder, "back"), recursive=True)
    assert tree(ember, f"{folder}/back") == files


def test_copies_take_a_name_that_exists_for_itself(ember, folder, tmp_path):
    ember.pipe({f"{folder}/a[1]": b"mine", f"{folder}/a1": b"other"})
    ember.copy(f"{folder}/a[1]", f"{folder}/b")
    assert ember.cat(f"{folder}/b") == b"mine"
    ember.get([f"{folder}/a[1]", f"{folder}/a1"], str(tmp_path))
    ember.put(list(tmp_path.glob("a*")), f"{folder}/back")
    assert tree(ember, f"{folder}/back") == {"a[1]": b"mine", "a1": b"other"}


def test_a_copy_that_would_leave_a_file_out_is_refused(ember, folder):
    ember.pipe({(a := f"{folder}/a/x"): b"1", (b := f"{folder}/b/x"): b"2"})
    for targets, fault in [
        (f"{folder}/c", "2 files would become"),
        ([f"{folder}/c"], "2 sources have 1 targets"),
        ([b, a], "before its own turn"),
    ]:
        with pytest.raises(ValueError, match=fault):
            ember.copy([a, b], targets)
    assert tree(ember, folder) == {"a/x": b"1", "b/x": b"2"}


def test_a_link_is_not_moved_over_its_own_file(ember, folder, cluster):
    ember.pipe(f"{folder}/step-9", b"data")
    with cluster.connect() as client:
        client.symlink("step-9", f"{folder}/latest")
    with pytest.raises(ValueError, match="is a link to"):
        ember.mv(f"{folder}/latest", f"{folder}/step-9")
    assert ember.cat(f"{folder}/step-9") == b"data"
