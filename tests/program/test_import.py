"""Import and export."""

import base64
import csv
import io
import json
import os
import pty
import random
import re
import select
import signal
import socket
import socketserver
import subprocess
import threading

import pytest
from harness import PATIENCE, json_lines

DIR = ("--dir", "data")
CLEAN = {"a": "1", "b": "café, two"}

AS_PEOPLE_SAVE_THEM = {
    "clean.csv": 'key,value\na,1\nb,"café, two"\n',
    "excel.CSV": '\ufeffkey,value\r\na,1\r\nb,"café, two"\r\n',
    "old-mac.csv": 'key,value\ra,1\rb,"café, two"',
    "semicolons.csv": "sep=;\nKey;VALUE\na;1\nb;café, two\n",
    "blank-rows.csv": '\nkey,value\n\na,1\n,\n  \nb,"café, two"\n,\n',
    "title.csv": 'Flags, "March",\n,,\nkey,value,\na,1,\nb,"café, two",\n',
    "padded.csv": 'key, value\na, 1\nb, "café, two"\n',
    "more-columns.csv": 'note,value,key\n"x\ny",1,a\n,"café, two",b\n',
    "repeated-key.csv": 'key,value\na,0\nb,"café, two"\na,1\n',
    "clean.tsv": "key\tvalue\na\t1\nb\tcafé, two\n",
    "windows.jsonl": '\ufeff{"key":"a","value":"1"}\r\n\r\n{"key":"b","value":"café, two"}',
    "other-fields.jsonl": '{"Value":1,"KEY":"a","x":{"key":2}}\n'
    '{"key_base64":"Yg==","value":"caf\\u00e9, two"}\n',
}

GOOD_JSON = '{"key":"a","value":"1"}\n'
BAD_FILES = {
    "cut.jsonl": (GOOD_JSON + '{"key":"b","val', 2, "bad JSON"),
    "two-on-a-line.jsonl": (GOOD_JSON.strip() + GOOD_JSON, 1, "bad JSON"),
    "zero-byte.jsonl": (GOOD_JSON.strip() + "\0" + GOOD_JSON, 1, "not UTF-8"),
    "array.jsonl": ('[\n{"key":"a","value":"1"}]', 1, "JSON array"),
    "table.txt": ("key,value\n", 1, "--format csv"),
    "no-value.jsonl": (GOOD_JSON + '\n{"key":"b"}', 3, '"value"'),
    "null.jsonl": ('{"key":"a","value":null}', 1, "null"),
    "both.jsonl": ('{"key":"a","value":"","value_base64":""}', 1, "twice"),
    "base64.jsonl": ('{"key":"a","value_base64":"?"}', 1, "not base64"),
    "object-key.jsonl": ('{"key":{},"value":""}', 1, "not a string"),
    "deep.jsonl": ('{"key":"a","value":' + "[" * 1_000_000, 1, "bad JSON"),
    "long-key.jsonl": (GOOD_JSON + json.dumps({"key": "k" * 4097, "value": ""}), 2, "4096"),
    "utf-16.csv": ("key,value\n".encode("utf-16"), 1, "UTF-16"),
    "latin-1.csv": ("key,value\na,1\nb,café\n".encode("latin-1"), 3, "not UTF-8"),
    "no-header.csv": ("id,email\na,1\n", 1, "--key-column"),
    "two-columns.csv": ("key,value,Value\n", 1, "two columns"),
    "open-quote.csv": ('key,value\na,"1\n2"\nb,"2\nc,3\n', 4, "never closed"),
    "stray-quote.csv": ('key,value\r\na,"1"2\r\nb,"3"\r\n', 2, "closing quote"),
    "long-row.csv": ("key,value\na,1\nb,2,3\n", 3, "3 cells"),
    "short-row.csv": ("key,value\ra,1\rTotal\r", 3, "1 cell"),
    "cut-off.csv": ("key,value,note\na,100,x\nb,20", 3, "2 cells"),
    "joined.csv": ("key,value\na,1\nkey,value\nb,2\n", 3, "header is repeated"),
    "joined-excel.csv": ("\ufeffkey,value\r\na,1\r\n\ufeffValue,Key\r\n", 3, "header is repeated"),
    "joined-quoted.csv": ('"key","value"\n"a","1"\n"key","value"', 3, "header is repeated"),
    "joined-padded.tsv": ("key\t value\na\t 1\nkey\t value\n", 3, "header is repeated"),
    "empty-key.csv": ("key,value\n,1\n", 2, "key is empty"),
}


def numbered(count, prefix="k"):
    return {f"{prefix}{number:06}": "v" for number in range(count)}


def index_of(qs, *target):
    return qs.status(*target)["index"]


@pytest.mark.parametrize("name", AS_PEOPLE_SAVE_THEM)
def test_a_file_as_people_save_it_imports_like_a_clean_one(qs, name):
    qs("import", *DIR, qs.file(name, AS_PEOPLE_SAVE_THEM[name]))
    assert qs.contents(*DIR) == CLEAN


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_by_line_before_anything_is_written(qs, name):
    content, line, cause = BAD_FILES[name]
    message = qs.error("import", *DIR, qs.file(name, content))
    assert f"line {line}: " in message
    assert cause in message.split(f"line {line}: ")[1]
    assert not (qs.directory / "data").exists()


def test_other_columns_and_no_header(qs):
    names = ("--key-column", "id", "--value-column", "E-mail")
    qs("import", *DIR, qs.file("a.csv", "e-mail,ID\nx,a\n"), *names)
    qs("import", *DIR, qs.file("b.jsonl", '{"id":7,"e-mail":"y"}'), *names)
    qs("import", *DIR, "-", "--format", "tsv", "--no-header", stdin=b'c\t {"n":1}\n')
    assert qs.contents(*DIR) == {"a": "x", "7": "y", "c": ' {"n":1}'}


@pytest.mark.parametrize(
    ("name", "content", "flags", "wanted"),
    [
        ("a.csv", "\na;1\napple;1,50\n", (), {"a": "1", "apple": "1,50"}),
        ("a.csv", 'apple;"1,50"', (), {"apple": "1,50"}),
        ("a.csv", 'a,"x;y\nz"\n', (), {"a": "x;y\nz"}),
        ("a.tsv", "apple\t1,50\n", (), {"apple": "1,50"}),
        ("a.csv", "apple;1,50\n", ("--delimiter", ";"), {"apple": "1,50"}),
        ("a.csv", "apple\t1,50\n", ("--delimiter", "tab"), {"apple": "1,50"}),
    ],
)
def test_without_a_header_the_first_row_decides_the_delimiter(qs, name, content, flags, wanted):
    qs("import", *DIR, qs.file(name, content), "--no-header", *flags)
    assert qs.contents(*DIR) == wanted


def test_an_unclear_delimiter_is_refused(qs):
    load = ("import", *DIR, "-", "--no-header", "--format", "csv")
    assert 'line 2: both "," and ";"' in qs.error(*load, "--dry-run", stdin=b"\napple;1,50\n")
    assert 'with "," between' in qs.error(*load, "--dry-run", stdin=b"a,1\nb;2\n")
    assert "--delimiter" in qs.error(*load, "--delimiter", ";;")
    assert "--format csv" in qs.error("import", *DIR, "-", "--delimiter", ";")


def test_quotes_that_join_tsv_lines_are_reported_and_can_be_text(qs):
    load = ("import", *DIR, qs.file("a.tsv", 'key\tvalue\na\t"open\nb\t2\nc\t5"\n'))
    assert re.search(rb"lines 2 to 4.*--no-quotes", qs.run(*load, "--dry-run").stderr)
    assert b"quotes" not in qs.run(*load, "--no-quotes").stderr
    assert qs.contents(*DIR) == {"a": '"open', "b": "2", "c": '5"'}


@pytest.mark.parametrize("name", ["csv", "tsv"])
def test_records_that_look_like_the_header_survive_a_table(qs, name):
    data = {"key": "value", "Value": "KEY", "\ufeffkey": "value", " key": " value"}
    qs("import", *DIR, "-", stdin=json_lines(data))
    qs("import", "--dir", "copy", "-", "--format", name, stdin=qs("export", *DIR, "--format", name))
    assert qs.contents("--dir", "copy") == data


def test_a_field_named_in_full_is_taken_as_it_is(qs):
    line = b'{"key":"a","data_base64":"Yg=="}'
    qs("import", *DIR, "-", "--value-column", "data_base64", stdin=line)
    assert qs.contents(*DIR) == {"a": "Yg=="}


@pytest.mark.parametrize(
    ("flag", "code"),
    [("--token-file=", 0), ("--sync=", 0), ("--db=", 2), ("--token-file", 2), ("--sync", 2)],
)
def test_an_option_without_a_value_leaves_a_dry_run_dry(qs, flag, code):
    result = qs.run("import", *DIR, qs.file("a.jsonl", GOOD_JSON), flag, "--dry-run", code=code)
    assert re.search(b"would import|dry run" if code == 0 else flag[:4].encode(), result.stderr)
    assert not (qs.directory / "data").exists()


def test_a_json_value_that_is_not_a_string_keeps_its_spelling(qs):
    values = ["1.10", "-0", "123456789012345678901234567890", "true", '{"a": [1, {"key": null}]}']
    lines = [f'{{"value" : {value} , "key":"{n}"}}' for n, value in enumerate(values)]
    lines += [f'{{"key":"last {n}","value":{value}}}' for n, value in enumerate(values)]
    qs("import", *DIR, "-", stdin="\n".join(lines).encode())
    assert list(qs.contents(*DIR).values()) == values * 2


def test_a_late_error_writes_nothing_from_a_file_or_a_pipe(qs):
    content = json_lines(numbered(25_000)) + b"oops\n"
    assert "line 25001" in qs.error("import", *DIR, qs.file("late.jsonl", content))
    assert not (qs.directory / "data").exists()
    message = qs.error("import", *DIR, "-", stdin=content)
    assert re.search("line 25001.*nothing was written", message)
    assert qs.contents(*DIR) == {}


@pytest.mark.parametrize("flags", [(), ("--sync", "k")])
def test_an_interrupted_import_writes_nothing(qs, root, flags):
    command = ("import", *root.target, "-", *flags)
    process = qs.start(*command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    # A pipe holds little, so most of this has been read when the write returns.
    process.stdin.write(json_lines(numbered(30_000)))
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    message = process.communicate(timeout=PATIENCE)[1].decode()
    assert process.returncode == 2
    assert "interrupted; nothing was written" in message
    assert index_of(qs, *root.target) == 0


def test_any_bytes_survive_json_lines(qs):
    def decoded(line, name):
        text = line.get(name)
        return base64.b64decode(line[name + "_base64"]) if text is None else text.encode()

    generator = random.Random(1)
    data = {generator.randbytes(n % 9 + 1): generator.randbytes(n % 7) for n in range(2000)}
    data |= {b"\0": b"\0", b"surrogate": b"\xed\xa0\x80", b"\xef\xbb\xbf": b"\xf4\x90\x80\x80"}
    lines = [
        json.dumps({"key_base64": key.decode(), "value_base64": value.decode()})
        for key, value in (map(base64.b64encode, pair) for pair in data.items())
    ]
    qs("import", *DIR, "-", stdin="\n".join(lines).encode())
    exported = qs("export", *DIR)
    records = [json.loads(line) for line in exported.splitlines()]
    assert [(decoded(r, "key"), decoded(r, "value")) for r in records] == sorted(data.items())
    qs("import", "--dir", "copy", "-", stdin=exported)
    assert qs("export", "--dir", "copy") == exported


@pytest.mark.parametrize(("name", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_any_text_survives_a_table_and_no_cell_is_a_formula(qs, name, delimiter):
    generator = random.Random(2)

    def text(least):
        alphabet = "\"',;\t\r\n =+-@1.aé\ufeff"
        return "".join(generator.choices(alphabet, k=generator.randint(least, 4)))

    data = {text(1): text(0) for _ in range(5000)} | {"key": "value", "number": "-1.5"}
    data |= {"'qs:" * n + text(1): "'qs:" * n + text(0) for n in (1, 2) for _ in range(100)}
    qs("import", *DIR, "-", stdin=json_lines(data))
    table = qs("export", *DIR, "--format", name)
    rows = list(csv.reader(io.StringIO(table.decode(), newline=""), delimiter=delimiter))
    assert len(rows) == len(data) + 1
    assert ["number", "-1.5"] in rows
    for cell in (cell for row in rows for cell in row):
        assert not re.match(r" *[=+\-@\t\r]", cell) or re.fullmatch(r"-[\d.]+", cell)
    qs("import", "--dir", "copy", qs.file(f"table.{name}", table))
    assert qs.contents("--dir", "copy") == data


def test_an_apostrophe_is_data_unless_the_user_says_otherwise(qs):
    data = {"phone": "'+4912345", "sql": "'-- note'", "'@key": "''=1", "text": "'qs:plain"}
    table = qs.file("a.csv", "key,value\n" + "".join(f"{k},{v}\n" for k, v in data.items()))
    qs("import", *DIR, table)
    assert qs.contents(*DIR) == data
    qs("import", "--dir", "stripped", table, "--strip-apostrophes")
    stripped = {"phone": "+4912345", "sql": "-- note'", "@key": "'=1", "text": "'qs:plain"}
    assert qs.contents("--dir", "stripped") == stripped


def test_a_json_array_gets_no_advice_that_could_store_encoded_values(qs):
    consul = b'[{"key": "flag", "flags": 0, "value": "b24="}]'
    assert "jq" not in qs.error("import", *DIR, "-", stdin=consul)


def test_an_output_file_is_whole_or_untouched(qs):
    qs("import", *DIR, "-", stdin=json_lines(numbered(2000)))
    folder = qs.directory / "out"
    folder.mkdir()
    table = qs.file("out/table.csv", "old")
    table.chmod(0o640)
    (folder / "link.csv").symlink_to("table.csv")
    assert qs("export", *DIR, "--output", "out/link.csv") == b""
    whole = qs("export", *DIR, "--format", "csv")
    assert (table.read_bytes(), table.stat().st_mode & 0o777) == (whole, 0o640)

    qs("put", *DIR, "last", "-", stdin=b"\xff")
    for name in ("out/table.csv", "out/new.csv"):
        assert f"{name} was not written" in qs.error("export", *DIR, "--output", name)
    assert sorted(os.listdir(folder)) == ["link.csv", "table.csv"]
    assert table.read_bytes() == whole
    assert "not a regular file" in qs.error("export", *DIR, "--output", "out")
    assert "No such file" in qs.error("export", *DIR, "--output", "missing/a.jsonl")


def test_a_new_output_file_is_for_its_owner_only(qs, request):
    previous = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(previous))
    qs("put", *DIR, "k", "v")
    qs("export", *DIR, "--output", "new.jsonl")
    assert (qs.directory / "new.jsonl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_last_row_without_a_line_end_gets_a_note(qs, end):
    notes = qs.run("import", *DIR, qs.file("a.csv", f"key,value\nk,valu{end}")).stderr
    assert notes.count(b"may have been cut short") == (0 if end else 1)
    assert qs.contents(*DIR) == {"k": "valu"}


@pytest.mark.parametrize("key", ["added", "changed", "deleted", "unrelated"])
def test_sync_does_not_overwrite_a_write_that_it_has_not_seen(qs, root, request, key):
    before = {"changed": "old", "deleted": "old"}
    qs("import", *root.target, "-", stdin=json_lines(before))
    large = random.Random(1).randbytes(100_000).hex()

    class Overtaker(socketserver.BaseRequestHandler):
        """Forwards a connection, and writes the key when the sync's large batch is under way."""

        def handle(self):
            host, port = root.address.split(":")
            sent = 0
            with socket.create_connection((host, int(port))) as server:
                while ready := select.select([self.request, server], [], [], PATIENCE)[0]:
                    if not (data := ready[0].recv(1 << 16)):
                        return
                    if ready[0] is server:
                        self.request.sendall(data)
                        continue
                    if sent < 50_000 <= sent + len(data):
                        qs("put", *root.target, key, "theirs")
                    sent += len(data)
                    server.sendall(data)

    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Overtaker)
    threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
    request.addfinalizer(relay.server_close)
    request.addfinalizer(relay.shutdown)
    target = ("--server", f"127.0.0.1:{relay.server_address[1]}", "--token-file", "tokens")
    file = qs.file("a.jsonl", json_lines({"added": large, "changed": "new"}))
    message = qs.error("import", *target, file, "--sync=")
    assert "another writer" in message and key in message and "perhaps" not in message
    assert qs.contents(*root.target) == before | {key: "theirs"}


@pytest.mark.parametrize("end", ["k2,valu", "k2,", "k2", 'k2,"say "', "k2,value2"])
@pytest.mark.parametrize("header", ["key,value\n", ""])
def test_sync_refuses_a_table_whose_last_row_may_be_cut(qs, header, end):
    data = {f"k{n}": f"value{n}" for n in (1, 2, 3)}
    qs("import", *DIR, "-", stdin=json_lines(data))
    table = qs.file("a.csv", f"{header}k1,value1\n{end}")
    message = qs.error("import", *DIR, table, "--sync", "k", *([] if header else ["--no-header"]))
    assert re.search(f"line {3 if header else 2}: .*ambiguous.*nothing was written", message)
    assert qs.contents(*DIR) == data


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_sync_takes_a_table_with_any_line_end(qs, end):
    qs("import", *DIR, qs.file("a.csv", f"key,value{end}k,v{end}"), "--sync", "")
    assert qs.contents(*DIR) == {"k": "v"}


def test_export_says_when_a_table_cannot_hold_a_value(qs):
    qs("put", *DIR, "logo", "-", stdin=b"\x89PNG")
    message = qs.run("export", *DIR, "--format", "csv", code=2).stderr.decode()
    assert re.search('incomplete.*"logo".*--format jsonl', message)


def test_export_is_identical_on_every_role(qs, root):
    data = numbered(300) | {"large": "text " * 5000}
    qs("import", *root.target, "-", stdin=json_lines(data))
    replica = qs.follow(root, "replica")
    proxy = qs.follow(replica, "proxy", cache_hard_limit="0", cache_window="0s")
    assert qs.contents(*proxy.target) == data
    assert len({qs("export", *node.target) for node in (root, replica, proxy)}) == 1


def test_sync_writes_only_the_difference(qs, target):
    before = {"other": "x", "p/changed": "old", "p/gone": "x", "p/same": "x"}
    qs("import", *target, "-", stdin=json_lines(before))
    wanted = {"p/same": "x", "p/new": "x", "p/changed": "new"}
    sync = ("import", *target, qs.file("wanted.jsonl", json_lines(wanted)), "--sync", "p/")

    assert qs(*sync, "--dry-run") == b"~\tp/changed\n-\tp/gone\n+\tp/new\n"
    assert qs.contents(*target) == before
    assert b"wrote 3 changes at index 2" in qs.run(*sync).stderr
    assert qs.contents(*target) == wanted | {"other": "x"}
    qs(*sync)
    assert index_of(qs, *target) == 2


def test_sync_guards_against_mass_deletion_and_stray_keys(qs):
    qs("import", *DIR, "-", stdin=json_lines(numbered(200)))
    (qs.directory / "scratch").mkdir()
    qs.environment["TMPDIR"] = "scratch"
    sync = ("import", *DIR, "-", "--sync", "k")
    assert "delete 200 of the 200" in qs.error(*sync)
    assert "--max-delete 21" in qs.error(*sync, stdin=json_lines(numbered(179)))
    assert "line 201" in qs.error(*sync, stdin=json_lines(numbered(200) | {"stray": ""}))
    assert index_of(qs, *DIR) == 1
    qs(*sync, stdin=json_lines(numbered(180)))
    qs(*sync, "--max-delete", "50%", stdin=json_lines(numbered(90)))
    assert qs.contents(*DIR) == numbered(90)
    assert os.listdir(qs.directory / "scratch") == []


def test_a_dry_run_creates_no_database(qs):
    assert qs("import", *DIR, "-", "--sync", "", "--dry-run", stdin=GOOD_JSON.encode()) == b"+\ta\n"
    qs("import", *DIR, "-", "--dry-run", stdin=GOOD_JSON.encode())
    assert not (qs.directory / "data").exists()


def test_progress_shows_only_on_a_terminal(qs):
    command = ("import", *DIR, qs.file("a.jsonl", GOOD_JSON))
    assert qs.run(*command).stderr == b"imported 1 record at index 1\n"
    screen, terminal = pty.openpty()
    assert qs.start(*command, stderr=terminal).wait(PATIENCE) == 0
    shown = b""
    while b"imported" not in shown:
        shown += os.read(screen, 4096)
    assert re.search(rb"importing \[#+\] 100% 1 record", shown)
    os.close(screen)
    os.close(terminal)
