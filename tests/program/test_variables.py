"""Environment variables: a flag beats its own, and other programs' do no harm."""

import re

import pytest

# What each command needs besides a database.
ARGUMENTS = {
    "put": ("k", "v"),
    "get": ("k",),
    "first": ("k",),
    "del": ("k",),
    "history": ("k",),
    "log": (),
    "diff": ("1",),
    "revert": ("1",),
    "import": ("one.jsonl",),
    "backup": ("copy",),
    "restore": ("copy",),
}
NOBODY = "--server=unix:nobody.sock"
CERTIFIED = (NOBODY, "--tls-ca=ca.pem")
# For each flag: a bad value with a place for a word, and the flags that get it looked at. The error
# shows the word, and so whether the value came from the flag or the variable.
PROBES = {
    "--dir": ("tokens/{}", ()),
    "--server": ("{}", ()),
    "--db": ("{}/..", ("--dir=data",)),
    "--token-file": ("{}", (NOBODY,)),
    "--tls-ca": ("{}", (NOBODY,)),
    "--tls-cert": ("{}", (*CERTIFIED, "--tls-key=ca.key")),
    "--tls-key": ("{}", (*CERTIFIED, "--tls-cert=ca.pem")),
    "--consul": ("{}", ("--server=consul://qs",)),
    "--consul-token-file": ("{}", ("--server=consul://qs", "--consul=http://127.0.0.1:0")),
    "--dns-server": ("{}", (NOBODY,)),
    "--config": ("{}", ()),
}
# No error shows these values. With the flag, the variable must make no difference.
SILENT = {"--insecure": ("false", "neither"), "--tls-server-name": ("", "needs-tls")}


def variables(qs, command):
    """The options of a command that have a variable."""
    pattern = r"^ +(--[a-z-]+)(?:(?!^ +--).)*?\[(QS_\w+)\]"
    return dict(re.findall(pattern, qs(command, "--help").decode(), re.MULTILINE | re.DOTALL))


def commands(qs):
    listing = qs("--help").decode().split("Subcommands:")[1]
    return re.findall(r"^  ([a-z-]+)  ", listing, re.MULTILINE)


def test_a_flag_beats_its_variable_in_every_command(qs):
    qs.certificate("ca")
    qs.file("one.jsonl", '{"key":"k","value":"v"}\n')
    qs("init", "--dir", "copy")
    checked = set()
    for command in commands(qs):
        for flag, variable in variables(qs, command).items():
            run = (command, *ARGUMENTS.get(command, ()))
            if command == "serve" and flag != "--config":
                # Any setting refuses one value given twice, and names where that came from.
                message = qs.error(*run, f"{flag}=1", f"{flag}=1", env={variable: "1"})
                assert message.startswith(f"qs: {flag}: "), (flag, message)
            elif flag in SILENT:
                given, other = SILENT[flag]
                run += (NOBODY, f"{flag}={given}")
                assert qs.error(*run, env={variable: other}) == qs.error(*run), (command, flag)
            else:
                value, context = PROBES[flag]
                run += (*context, f"{flag}={value.format('from-flag')}")
                message = qs.error(*run, env={variable: value.format("from-variable")})
                if "works on a directory" not in message:
                    assert "from-flag" in message, (command, flag, message)
            checked.add(flag)
    assert checked > PROBES.keys() | SILENT.keys()


def test_a_variable_stands_in_for_its_flag(qs):
    qs.certificate("ca")
    for flag, variable in variables(qs, "get").items():
        if flag in SILENT:
            value, context, shown = SILENT[flag][1], (NOBODY,), "QS_INSECURE|needs the authority"
        else:
            shown = "from-variable"
            value, context = PROBES[flag][0].format(shown), PROBES[flag][1]
        assert re.search(shown, qs.error("get", "k", *context, env={variable: value})), flag


def test_a_write_lands_in_the_database_that_the_flag_names(qs):
    env = {"QS_DIR": "data", "QS_DB": "prod"}
    qs("put", "k", "prod", env=env)
    qs("put", "--db", "staging", "k", "staging", env=env)
    for name in ("prod", "staging"):
        assert qs.contents("--dir", "data", "--db", name) == {"k": name}


@pytest.mark.parametrize(
    "service", ["qs", "qs-replica", "qs-http", "qs-cache", "qs-dir", "qs-server", "qs-tls-ca"]
)
def test_the_variables_of_a_kubernetes_service_are_ignored(qs, service):
    links = {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "1", "SERVICE_PORT_GRPC_TLS": "1"}
    links["PORT"] = "tcp://127.0.0.1:1"
    for protocol in ("tcp", "udp", "sctp"):
        port = f"PORT_1_{protocol.upper()}"
        links |= {port: f"{protocol}://127.0.0.1:1", f"{port}_PROTO": protocol}
        links |= {f"{port}_PORT": "1", f"{port}_ADDR": "127.0.0.1"}
    prefix = service.upper().replace("-", "_")
    qs.environment |= {f"{prefix}_{name}": value for name, value in links.items()}
    root = qs.serve("root")
    assert qs("put", *root.target, "k", "v") == b"1\n"
    assert "QS_" not in root.log()
