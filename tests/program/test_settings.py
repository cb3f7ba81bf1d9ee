"""How qs serve resolves and checks its settings."""

import os

import pytest
import yaml
from harness import REPOSITORY, WRITER

LEAST = ("--dir", "data", "--listen", "unix:qs.sock")
PROXY = (*LEAST, "--role", "proxy", "--upstream", "unix:up.sock")


def resolve(qs, *flags, config="", env=None):
    """Returns the process's settings, with the default database's merged in."""
    output = qs("serve", "--check", "--config", qs.file("qs.yaml", config), *flags, env=env)
    settings = yaml.safe_load(output)
    return settings | settings["databases"].get("default", {})


def test_a_flag_beats_the_environment_which_beats_the_file(qs):
    config = "shutdown-drain: 1s"
    env = {"QS_SHUTDOWN_DRAIN": "2s"}
    assert resolve(qs, *LEAST)["shutdown-drain"] == "5s"
    assert resolve(qs, *LEAST, config=config)["shutdown-drain"] == "1s"
    assert resolve(qs, *LEAST, config=config, env=env)["shutdown-drain"] == "2s"
    flag = "--shutdown-drain=3s"
    assert resolve(qs, *LEAST, flag, config=config, env=env)["shutdown-drain"] == "3s"
    assert not resolve(qs, *LEAST, "--insecure=false", env={"QS_INSECURE": "1"})["insecure"]


def test_lists_replace(qs):
    config = "replica: [unix:a, unix:b]"
    env = {"QS_REPLICA": "unix:c, unix:d"}
    flags = ("--replica", "[::1]:1", "--replica", "unix:f")
    assert resolve(qs, *PROXY, config=config)["replica"] == ["unix:a", "unix:b"]
    assert resolve(qs, *PROXY, config=config, env=env)["replica"] == ["unix:c", "unix:d"]
    assert resolve(qs, *PROXY, *flags, config=config, env=env)["replica"] == ["[::1]:1", "unix:f"]


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ("cache-soft-limit: 200GiB", "cache-hard-limit", "400GiB"),
        ("cache-hard-limit: 1.5 gib", "cache-soft-limit", "768MiB"),
        ("log_level: WARNING", "log-level", "warning"),
        ("fetch-limit: 1MB", "fetch-limit", "1000000B"),
        ("\ufeff# Saved on Windows\r\ncache-window: 500ms\r\n", "cache-window", "500ms"),
        ("# Old Mac\rcache-window: 1s\r", "cache-window", "1s"),
        ("max-age: 90s", "max-age", "1m30s"),
        ("cache-window: 1h 30m", "cache-window", "1h30m"),
        ("{access-log: reads.log, access-log-sample: 5%}", "access-log-sample", 0.05),
        ("access-log: data/reads.log", "access-log", "data/reads.log"),
        ("admin-listen: 7402", "admin-listen", "127.0.0.1:7402"),
        ("admin-listen: :7402", "admin-listen", "127.0.0.1:7402"),
        ("admin-listen: 0.0.0.0:7402", "admin-listen", "0.0.0.0:7402"),
    ],
)
def test_values_as_people_write_them(qs, config, name, value):
    assert resolve(qs, *PROXY, config=config)[name] == value


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (LEAST, "role: root\nlistn: x", "line 2: listn: unknown setting; did you mean listen?"),
        (LEAST, "log-level: info\nlog_level: info", "line 2: log_level: given twice"),
        (LEAST, "role: root\n---\nrole: root", "line 3: role: given twice"),
        (LEAST, "token-file:", "token-file: expected a value"),
        (LEAST, "role: [root", "bad YAML"),
        (LEAST, ",role: root", "line 1: bad YAML: a stray comma"),
        (LEAST, "# Settings\n{role: root},\n", "line 2: bad YAML: a stray comma"),
        (LEAST, "[" * 100_000, "bad YAML"),
        (LEAST, "databases:\n  a:\n\trole: root", "line 3 is indented with a tab"),
        (LEAST, "role:\u00a0root\nmemory: 1GiB", "line 1 has a no-break space"),
        (LEAST, "role root", "line 1: expected"),
        (LEAST, "memory: 2G", 'memory: "2G" is not a size'),
        (LEAST, "shutdown-drain: 5", 'shutdown-drain: "5" is not a time'),
        (LEAST, "shutdown-drain: -5s", "shutdown-drain"),
        (LEAST, "max-age: 0s", "max-age: it may not be zero"),
        (PROXY, "history-limit: 1GiB", "history-limit contradicts the role"),
        (LEAST, "compression-level: 20", "compression-level"),
        (LEAST, "http-listen: localhost:99999", "http-listen"),
        (LEAST, "role: leader", "root, replica, proxy"),
        (LEAST, "upstream: unix:a", "upstream contradicts the role"),
        (LEAST, "role: replica", "upstream is required"),
        (LEAST, "tls-cert: a.pem", "tls-cert needs tls-key"),
        (LEAST, "{tls-cert: a.pem, tls-key: a.key}", "a.pem: No such file"),
        (LEAST, "token-file: missing", "missing"),
        (LEAST, "http-listen: unix:qs.sock", "listen and http-listen"),
        (LEAST, "databases: {a: , a: }", "a is given twice"),
        (LEAST, "databases: {a: {listen: x}}", "top level"),
        (LEAST, "databases: {a: {cache-window: 1s}}", "cache-window contradicts the role"),
        (LEAST, "databases: {a: {access-log: x}, b: {access-log: ./x}}", "cannot share"),
        ((*LEAST, "--db", "dsn"), "databases: {dns: }", 'no database "dsn"'),
        (LEAST, "databases: {a: {dir: own}}", "--dir contradicts the own directory"),
        (LEAST, "access-log: missing/reads.log", "missing/reads.log: No such file"),
        (LEAST, "access-log: .", "is a directory"),
        (LEAST, "access-log-sample: 5%", "access-log-sample needs access-log"),
        (LEAST, "databases: {a: {access-log-limit: 1MB}}", "access-log-limit needs access-log"),
        (LEAST, "{db: [a], databases: {a: }}", "db and databases"),
        *((LEAST, f"db: '{name}'", "name") for name in ("", "a//b", "a/./b", "../a", "a/")),
        ((*LEAST, "--listen", "unix:b"), "", "--listen: expected one value"),
        ((*LEAST, "--bogus"), "", "--bogus"),
        (PROXY, "{cache-soft-limit: 2MiB, cache-hard-limit: 1MiB}", "above cache-hard-limit"),
        (PROXY, "replica: no-port", "no-port"),
        (("--dir", "data"), "", "listen is required"),
        (("--listen", "unix:a"), "", "dir is required"),
        # The library's defaults for authentication, on each data listener.
        (("--dir", "data"), "listen: 127.0.0.1:7400", "listen: "),
        (("--dir", "data"), "{listen: 0.0.0.0:7400, token-file: tokens}", "TLS"),
        (LEAST, "http-listen: 127.0.0.1:7401", "http-listen: "),
        (LEAST, "{http-listen: 0.0.0.0:7401, token-file: tokens}", "TLS"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_setting_fails_by_name(qs, flags, config, cause):
    assert cause in qs.error("serve", "--check", "--config", qs.file("qs.yaml", config), *flags)


def test_db_picks_a_listed_database_or_adds_one_with_its_role(qs):
    config = "{access-log-sample: 5%, databases: {dns: {access-log: reads.log}, flags: }}"
    resolved = resolve(qs, *LEAST, "--db=dns", "--db=new=root", config=config)
    assert resolved["databases"].keys() == {"dns", "new"}


def test_a_misspelt_variable_fails_and_a_foreign_one_is_reported(qs):
    assert "did you mean QS_LISTEN" in qs.error("serve", "--check", *LEAST, env={"QS_LISTN": "1"})
    foreign = qs.run("serve", "--check", *LEAST, env={"QS_BUILD_DIR": "x"})
    assert b"QS_BUILD_DIR is not a setting" in foreign.stderr
    assert "QS_HTTP_LISTEN" in qs.error("serve", "--check", *LEAST, env={"QS_HTTP_PORT": "80"})


def test_a_directory_of_another_role_fails_the_check(qs):
    qs("put", "--dir", "data", "k", "v")
    assert "is a root's" in qs.error("serve", "--check", *PROXY)


def test_check_changes_nothing_shows_no_secret_and_reads_back(qs):
    config = """
        listen: 127.0.0.1:7400
        token-file: tokens
        dir: data
        upstream: unix:up.sock
        databases:
          dns: {role: proxy, cache-pin: ["a: #b"]}
          team/flags: {role: replica, upstream: unix:other.sock}
          local: {dir: elsewhere}
    """
    resolved = resolve(qs, config=config)
    databases = resolved["databases"]
    assert {name: (d["role"], d["dir"], d.get("upstream")) for name, d in databases.items()} == {
        "dns": ("proxy", "data/databases/dns", ["unix:up.sock"]),
        "team/flags": ("replica", "data/databases/team+flags", ["unix:other.sock"]),
        "local": ("root", "elsewhere", None),
    }
    printed = qs("serve", "--check", "--config", "qs.yaml").decode()
    assert WRITER not in printed
    assert resolve(qs, config=printed) == resolved
    assert sorted(os.listdir(qs.directory)) == ["qs.yaml", "tokens"]


def test_the_reference_page_has_the_current_table(qs):
    assert qs("serve", "--list-settings").decode() in (REPOSITORY / "docs/settings.md").read_text()
