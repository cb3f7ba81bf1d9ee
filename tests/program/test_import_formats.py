"""Importing lists, hosts files, settings, other stores' exports and directory trees."""

import json
import os
import re

import pytest

DIR = ("--dir", "data")

CONSUL = json.dumps(
    [
        {"key": "svc/", "flags": 0, "value": ""},
        {"key": "svc/mode", "flags": 0, "value": "ZmFzdA=="},
    ],
    indent=1,
)
ETCD = '{"header":{"cluster_id":1},"kvs":[{"key":"L2E=","value":"MQ=="},{"key":"L2I="}],"count":2}'

# By file name: the format, the text, and its keys and values.
FILES = {
    "denylist.txt": (
        "list",
        "# Who\n\n  a.test  # why\nb.test/#top\n10.0.0.0/8 ; a range\n",
        {"a.test": "", "b.test/#top": "", "10.0.0.0/8": ""},
    ),
    "hosts": (
        "hosts",
        "# Who\n10.0.0.1\ta.test b.test# two\nfe80::1%lo0 c.test\n",
        {"a.test": "10.0.0.1", "b.test": "10.0.0.1", "c.test": "fe80::1%lo0"},
    ),
    ".env.production": (
        "env",
        "A=01234 # note\nexport B = x#y=$A\nexported=\nC='a \\n # b'\n"
        'D="say \\"é\\"\\n  \nC:\\dir" # note\n',
        {
            "A": "01234",
            "B": "x#y=$A",
            "exported": "",
            "C": "a \\n # b",
            "D": 'say "é"\n  \nC:\\dir',
        },
    ),
    "settings.json": (
        "json",
        '{\n"v": 1.10, "z": -0, "big": 123456789012345678901234567890,\n'
        '"db": {"key": null, "hosts": ["é", false], "none": {}}, "empty": []\n}\n',
        {"v": "1.10", "z": "-0", "big": "123456789012345678901234567890", "empty": "[]"}
        | {"db/key": "null", "db/hosts/0": "é", "db/hosts/1": "false", "db/none": "{}"},
    ),
    "records.json": (
        "json",
        '[{"key": "a", "value": 1.10},\n{"key_base64": "Yg==", "value": {"x":\n[1]}}]\n',
        {"a": "1.10", "b": '{"x":\n[1]}'},
    ),
    "settings.yml": (
        "yaml",
        "---\nno: no\nv: 1.10\nzip: 01234\nnull: ~\nunset:\nraw: !!binary aGk=\n"
        "text: |\n  é\n  two\nbase: &base {a: 1, b: [x]}\nown:\n  a: 2\n  <<: *base\n---\n",
        {"no": "no", "v": "1.10", "zip": "01234", "null": "~", "unset": "", "raw": "hi"}
        | {"text": "é\ntwo\n", "base/a": "1", "base/b/0": "x", "own/a": "2", "own/b/0": "x"},
    ),
    "consul.json": ("consul", CONSUL + "\n", {"svc/": "", "svc/mode": "fast"}),
    "etcd.json": ("etcd", ETCD + "\n", {"/a": "1", "/b": ""}),
}

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))
BAD_FILES = {
    "page.list": ("a.test\n<!DOCTYPE html>\n", "line 2: .* has a space"),
    "hosts.list": ("0.0.0.0 a.test\n", "line 1: .*--format hosts"),
    "pasted.list": ("a.test\u00a0\n", "line 1: .*no-break space"),
    "names.hosts": ("0.0.0.0 a.test\nb.test\n", "line 2: .*--format list"),
    "swapped.hosts": ("a.test 0.0.0.0\n", "line 1: expected an IP address"),
    "bare.env": ("A=1\nsecret\n", "line 2: expected NAME=VALUE"),
    "open.env": ('A="1\nB=2\n', "line 1: .*never closed"),
    "stray.env": ('A="1\nB="2"\n', "line 1: .*closing quote on line 2"),
    "utf-16.env": ("A=1\n".encode("utf-16"), "line 1: .*UTF-16"),
    "latin-1.yaml": ("a: 1\nb: é\n".encode("latin-1"), "line 2: .*not UTF-8"),
    "cut.json": ('{\n"a": 1,\n"b', "line 3: bad JSON"),
    "comma.json": ('{\n"a": 1,\n}', "line 3: .*comma"),
    "lines.json": ('{"id": 1}\n{"id": 2}\n', "line 2: .*--format jsonl"),
    "twice.json": ('{"a": {"x": 1},\n"a": {"y": 2}}', 'line 2: "a" is given twice'),
    "scalar.json": ("1", "line 1: expected a JSON object or array"),
    "words.json": ('[\n"a"]', "line 2: expected an object"),
    "null.json": ('[\n{"key": "a", "value": null}]', "line 2: .*null"),
    "deep.json": ('{"a":' + "[" * 100_000, "line 1: .*nested more than 64"),
    "backup.json": (CONSUL, "line 1: .*--format consul"),
    "dump.json": (ETCD, "line 1: .*--format etcd"),
    "consul-plain.json": (CONSUL.replace("ZmFzdA==", "fast!"), "line 10: .*not base64"),
    "etcd-limit.json": (ETCD.replace('"count":2', '"count":3'), "line 1: .*no --limit"),
    "open.yaml": ('a: 1\nb: "2\n', "line 2: bad YAML"),
    "tabs.yaml": ("a:\n\tb: 1\n", "line 2: .*not tabs"),
    "pasted.yaml": ("a:\n\u00a0\u00a0b: 1\n", "line 2: .*no-break space"),
    "two.yaml": ("a: 1\n---\nb: 2\n", "line 3: a second document"),
    "list.yaml": ("- a\n", "line 1: expected a mapping"),
    "tag.yaml": ("a: !include b.yaml\n", 'line 1: the tag "!include"'),
    "template.yaml": ("a: {{ b }}\n", "line 1: .*quote it"),
    "glob.yaml": ("a: *b\n", "line 1: .*no anchor"),
    "loop.yaml": ("a: &a [*a]\n", "line 1: the alias is inside"),
    "deep.yaml": ("a: " + "[" * 100_000, "line 1: .*nested more than 64"),
    "chain.yaml": (CHAIN, "line 65: .*nested more than 64"),
    "laughs.yaml": (LAUGHS, r"line \d+: aliases make"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_name_picks_the_format_however_the_file_was_saved(qs, name):
    _, text, wanted = FILES[name]
    saved = [text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r").rstrip()]
    for number, content in enumerate(saved):
        qs("import", *DIR, qs.file(name, content), "--prefix", f"{number}:")
    assert qs.contents(*DIR) == {f"{n}:{k}": v for n in range(3) for k, v in wanted.items()}


@pytest.mark.parametrize("name", FILES)
def test_without_a_name_the_error_names_the_format(qs, name):
    form, text, wanted = FILES[name]
    assert f"--format {form};" in qs.error("import", *DIR, "-", "--dry-run", stdin=text.encode())
    qs("import", *DIR, "-", "--format", form, stdin=text.encode())
    assert qs.contents(*DIR) == wanted


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_by_line_and_cause(qs, name):
    content, cause = BAD_FILES[name]
    assert re.search(cause, qs.error("import", *DIR, qs.file(name, content)))
    assert not (qs.directory / "data").exists()


def test_json_lines_are_json_lines_under_any_name(qs):
    for name in FILES:
        record = {"key": name, "value": "v", "expires": "2001-01-01T00:00:00Z"}
        qs("import", *DIR, qs.file(name, "\n" + json.dumps(record)))
    qs("import", *DIR, qs.file("empty.json", "\n"))
    assert qs.contents(*DIR) == dict.fromkeys(FILES, "v")


def test_what_another_store_kept_beside_its_values_is_mentioned(qs):
    def notes(name, text, *flags):
        return qs.run("import", *DIR, qs.file(name, text), "--dry-run", *flags).stderr

    assert b"flags on 2 keys" in notes("consul.json", CONSUL.replace(": 0", ": 7"))
    assert b"1 key with a lease" in notes("etcd.json", ETCD.replace('"MQ=="', '"MQ==","lease":5'))
    assert b"--format consul decodes" in notes("a.json", CONSUL, "--format", "json")


def test_the_summary_says_when_records_share_a_key(qs):
    load = ("import", *DIR, qs.file("a.yaml", "a/b: 1\na: {b: 2}\nc: 3\n"))
    for flags in (["--dry-run"], [], ["--sync="]):
        assert b"3 records have only 2 keys" in qs.run(*load, *flags).stderr
    assert qs.contents(*DIR) == {"a/b": "2", "c": "3"}


def test_a_sync_refuses_a_list_whose_last_line_may_be_cut(qs):
    sync = ("import", *DIR, "-", "--format", "list", "--sync", "p/")
    assert "--prefix" in qs.error(*sync, stdin=b"a.test\n")
    assert "cut short" in qs.error(*sync, "--prefix", "p/", stdin=b"a.test\nb.te")
    qs(*sync, "--prefix", "p/", stdin=b"a.test\n")
    assert qs.contents(*DIR) == {"p/a.test": ""}


def test_columns_are_refused_where_they_would_be_ignored(qs):
    for name in ("hosts", "settings.json"):
        load = ("import", *DIR, qs.file(name, FILES[name][1]), "--key-column", "id")
        assert "--key-column and --value-column" in qs.error(*load)


def test_a_directory_gives_a_key_for_each_file(qs):
    for folder in ("tree/a/b", "tree/.git", "tree/empty"):
        (qs.directory / folder).mkdir(parents=True)
    files = {"a/b/c.json": "\ufeff{}\r\n", ".hidden": ""}
    for name, content in (files | {".git/HEAD": "x"}).items():
        qs.file(f"tree/{name}", content)
    (qs.directory / "tree/link").symlink_to("a/b/c.json")
    qs("import", *DIR, "tree", "--prefix", "t/", "--sync", "t/")
    files["link"] = files["a/b/c.json"]
    assert qs.contents(*DIR) == {f"t/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("link", "cause"),
    [("../tokens", "outside"), (".", "second time"), ("gone", "cannot follow"), (None, "no file")],
)
def test_a_directory_with_a_stray_link_or_a_pipe_is_refused(qs, link, cause):
    path = qs.directory / "tree/odd"
    path.parent.mkdir()
    if link:
        path.symlink_to(link)
    else:
        os.mkfifo(path)
    assert cause in qs.error("import", *DIR, "tree")


def test_a_link_into_version_control_is_refused(qs):
    (qs.directory / "tree/sub/.git").mkdir(parents=True)
    qs.file("tree/sub/.git/config", "secret")
    (qs.directory / "tree/link").symlink_to("sub/.git/config")
    assert "version control" in qs.error("import", *DIR, "tree")


def test_a_directory_is_imported_without_the_database_in_it(qs):
    (qs.directory / "tree").mkdir()
    qs.file("tree/a", "1")
    inside = ("--dir", "tree/db/")
    qs("import", *inside, "tree")
    assert b"left out" in qs.run("import", *inside, "tree").stderr
    assert qs.contents(*inside) == {"a": "1"}
    assert "own directory" in qs.error("import", *inside, "tree/db")


def test_settings_that_read_as_one_record_get_a_note(qs):
    def is_noted(name, text):
        return b"--format json" in qs.run("import", *DIR, qs.file(name, text)).stderr

    settings = '{"db":{"host":"h"},"key":"k1","value":"v"}\n'
    assert is_noted("x.json", settings)
    assert not is_noted("x.jsonl", settings)
    assert not is_noted("two.json", settings * 2)
    assert not is_noted("plain.json", '{"key":"k1","value":"v"}')
    assert qs.contents(*DIR) == {"k1": "v"}
    qs("import", *DIR, "x.json", "--format", "json")
    assert qs("get", *DIR, "db/host") == b"h"
