"""qs export --to-dir."""

import os
import random
import signal

import pytest
from harness import PATIENCE, eventually, json_lines

DIR = ("--dir", "data")
EXPORT = ("export", *DIR, "app/", "--to-dir", "out")


def files_in(top):
    """What a reader finds under the usual names."""
    found = {}
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith("..")]
        for name in names:
            if not name.startswith(".."):
                path = top / folder / name
                found[str(path.relative_to(top))] = path.read_text()
    return found


def make(qs, target, files):
    """Makes the keys under app/ these, in one write."""
    sync = ("--prefix", "app/", "--sync", "app/", "--max-delete", "100%")
    qs("import", *target, "-", *sync, stdin=json_lines(files))


class Watch:
    def __init__(self, qs, root, *flags):
        self.qs, self.root = qs, root
        self.out = qs.directory / "out"
        self.log = qs.directory / "export.log"
        with self.log.open("wb") as log:
            command = ("export", *root.target, "app/", "--to-dir", "out", "--watch", *flags)
            self.process = qs.start(*command, stderr=log)

    def await_note(self, text):
        eventually(lambda: text in self.log.read_text() or self.process.poll() is not None)
        assert text in self.log.read_text()

    def caught_up(self):
        self.await_note(f"is at index {int(self.root.metric('qs_index'))}\n")
        return files_in(self.out)


def test_an_export_replaces_the_last_and_imports_as_it_was(qs):
    out = qs.directory / "out"
    for files in ({"a": "1", "b/c/d": "é\n", "gone": ""}, {"a/x": "2", "b": "3"}):
        make(qs, DIR, files | {"folder/": ""})
        qs(*EXPORT)
        assert files_in(out) == files
    assert [name[:6] for name in sorted(os.listdir(out))] == [
        "..data",
        "..qs-e",
        "..set-",
        "a",
        "b",
    ]
    assert out.stat().st_mode & 0o777 == 0o700
    qs("import", "--dir", "copy", "out")
    assert qs.contents("--dir", "copy") == files


@pytest.mark.parametrize(
    "key",
    ["../x", "b/../../../x", "/x", "b//x", "./x", "b/", "..data", "x\0", "x" * 256, "b/" * 64 + "x"]
    + [("x" * 200 + "/") * 11 + "x", "a/x", "dir"],
    ids=lambda key: ascii(key[:12]),
)
def test_a_key_that_cannot_be_a_file_changes_nothing(qs, key):
    good = {"a": "1", "dir/b": "2"}
    make(qs, DIR, good)
    qs(*EXPORT)
    make(qs, DIR, good | {"a": "new", key: "v"})
    before = sorted(qs.directory.rglob("*"))
    assert "cannot be a file" in qs.error(*EXPORT)
    assert sorted(qs.directory.rglob("*")) == before
    assert files_in(qs.directory / "out") == good


def test_what_the_export_did_not_make_is_left_alone(qs):
    make(qs, DIR, {"a": "1"})
    out = qs.directory / "out"
    out.mkdir()
    mine = qs.file("out/mine", "mine")
    assert "not made by qs export" in qs.error(*EXPORT)
    assert os.listdir(out) == ["mine"]

    mine.unlink()
    qs(*EXPORT)
    qs.file("out/mine", "mine")
    qs(*EXPORT)
    make(qs, DIR, {"a": "2", "mine": "theirs"})
    assert "out/mine: File exists" in qs.error(*EXPORT)
    assert files_in(out) == {"a": "1", "mine": "mine"}


def test_links_in_the_directory_lead_no_write_outside_it(qs, root):
    outside = qs.directory / "outside"
    outside.mkdir()
    qs.file("outside/x", "kept")
    make(qs, root.target, {"a/x": "1", "file": "1"})
    watch = Watch(qs, root)
    watch.caught_up()
    current = (watch.out / "..data").resolve()
    (current / "b").symlink_to(outside)
    (current / "c").symlink_to(outside / "x")
    (watch.out / "..set-planted").symlink_to(outside)
    (watch.out / "..data-next").symlink_to(outside)
    qs("put", *root.target, "app/file", "2")  # The set with the links is the next one after this.
    watch.caught_up()
    make(qs, root.target, {"b/x": "3", "c": "3"})
    watch.await_note('"app/b/x" cannot be a file')
    watch.process.terminate()
    assert watch.process.wait(PATIENCE) == 0
    qs("export", *root.target, "app/", "--to-dir", "out")
    assert files_in(watch.out) == {"b/x": "3", "c": "3"}
    assert files_in(outside) == {"x": "kept"}


def test_a_watch_follows_random_changes_and_rewrites_only_those(qs, root):
    generator = random.Random(1)
    make(qs, root.target, {"still": "x"})
    watch = Watch(qs, root)
    watch.caught_up()
    still = (watch.out / "still").stat()
    for _ in range(12):
        files = {"still": "x"}
        for name in "abc":
            for path in generator.choice([[], [""], ["/x"], ["/x/y", "/z"]]):
                files[name + path] = generator.choice("12")
        make(qs, root.target, files)
        assert watch.caught_up() == files
        assert {n for n in os.listdir(watch.out) if n[0] != "."} == {n.split("/")[0] for n in files}
    now = (watch.out / "still").stat()
    assert (now.st_ino, now.st_mtime_ns) == (still.st_ino, still.st_mtime_ns)
    assert "another qs export" in qs.error("export", *root.target, "--to-dir", "out")


def test_a_set_that_a_reader_holds_outlasts_the_swap(qs, root):
    make(qs, root.target, {"a": "1", "b": "1"})
    watch = Watch(qs, root)
    watch.caught_up()
    held = (watch.out / "..data").resolve()
    make(qs, root.target, {"a": "2", "b": "2"})
    assert watch.caught_up() == {"a": "2", "b": "2"}
    assert files_in(held) == {"a": "1", "b": "1"}
    make(qs, root.target, {"a": "3", "b": "3"})
    watch.caught_up()
    assert not held.exists()


def test_a_watch_keeps_the_last_good_set_until_a_bad_key_is_gone(qs, root):
    make(qs, root.target, {"a": "1"})
    watch = Watch(qs, root)
    watch.caught_up()
    make(qs, root.target, {"a": "2", "a/b": "2"})
    watch.await_note('not updated to index 2: the key "app/a/b"')
    assert files_in(watch.out) == {"a": "1"}
    qs("del", *root.target, "app/a")
    assert watch.caught_up() == {"a/b": "2"}


def test_a_watch_starts_afresh_after_a_restore(qs):
    listen = {"listen": f"unix:{qs.directory}/qs.sock"}
    make(qs, DIR, {"kept": "1"})
    qs("backup", *DIR, "copy")
    root = qs.serve("data", **listen)
    make(qs, root.target, {"kept": "2", "lost": "2"})
    watch = Watch(qs, root)
    watch.caught_up()
    root.stop()
    qs("restore", "copy", "--dir", "restored")
    watch.root = qs.serve("restored", **listen)
    assert watch.caught_up() == {"kept": "1"}


def test_the_command_runs_after_each_change_and_sees_no_key(qs, root):
    trap = "$(touch trapped); `touch trapped`"
    make(qs, root.target, {"a": "1", trap: trap})
    command = 'env >> env; echo "$QS_EXPORT_INDEX $(cat out/a) $#" >> runs; exit 3'
    watch = Watch(qs, root, "--exec", command)
    watch.await_note("exited with 3")
    qs("put", *root.target, "other", "x")
    qs("put", *root.target, "app/a", "2")
    eventually(lambda: watch.log.read_text().count("exited with 3") == 2)
    watch.process.send_signal(signal.SIGINT)
    assert watch.process.wait(PATIENCE) == 0
    assert (qs.directory / "runs").read_text() == "1 1 0\n3 2 0\n"
    assert "trapped" not in (qs.directory / "env").read_text()
    assert not (qs.directory / "trapped").exists()
    once = ("export", *root.target, "app/", "--to-dir", "out", "--exec")
    assert qs(*once, "cat out/a") == b"2"
    assert "exited with 1" in qs.error(*once, "false")
    assert "--server" in qs.error(*EXPORT, "--watch")


def test_a_watch_waits_for_a_file_in_its_way_and_restores_links(qs, root):
    make(qs, root.target, {"a": "1", "b": "1"})
    watch = Watch(qs, root)
    watch.caught_up()
    mine = qs.file("out/mine", "mine")
    wanted = {"a": "2", "b": "1", "mine": "theirs"}
    make(qs, root.target, wanted)
    watch.await_note("out/mine: File exists")
    assert files_in(watch.out) == {"a": "1", "b": "1", "mine": "mine"}
    mine.unlink()
    assert watch.caught_up() == wanted

    (watch.out / "b").unlink()
    qs("put", *root.target, "app/a", "3")
    assert watch.caught_up() == wanted | {"a": "3"}


def test_a_watch_notices_a_link_that_was_replaced_or_renamed(qs, root):
    make(qs, root.target, {"a": "1", "b": "1", "c": "1"})
    watch = Watch(qs, root)
    watch.caught_up()
    qs.file("edited", "mine").replace(watch.out / "b")  # As sed -i does.
    (watch.out / "c").rename(qs.directory / "moved")
    qs("put", *root.target, "app/a", "2")
    watch.await_note("out/b: File exists")
    (watch.out / "b").unlink()
    assert watch.caught_up() == {"a": "2", "b": "1", "c": "1"}


def test_an_export_that_drops_the_time_leaves_out_expired_keys(qs):
    qs("put", *DIR, "app/live", "v", "--ttl", "1h")
    put = qs.run("put", *DIR, "app/dead", "v", "--ttl", "1ms")
    assert b"while a root is running" in put.stderr
    assert qs("export", *DIR, "--format=csv", "--drop-ttl") == b"key,value\napp/live,v\n"
    qs(*EXPORT)
    assert files_in(qs.directory / "out") == {"live": "v"}
