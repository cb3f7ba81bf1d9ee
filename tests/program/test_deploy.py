"""The files in examples/deploy, and the operator's quick start, agree with the program."""

import contextlib
import os
import re
import signal
import socket
import subprocess

import pytest
import yaml
from harness import PATIENCE, REPOSITORY

DEPLOY = REPOSITORY / "examples/deploy"
EXPIRY = "qs_certificate_expiry_timestamp_seconds"


def check(qs, config):
    """Returns the settings, with the files that they name made in the scratch directory."""
    qs.certificate("tls")
    local = re.sub(r"/etc/qs/\S*token\S*", "tokens", config.replace("/var/lib/qs", "data"))
    local = re.sub(r"/etc/qs/\S*\.(pem|crt)", "tls.pem", local)
    local = re.sub(r"/etc/qs/\S*\.key", "tls.key", local)
    local = re.sub(r"[\w-]+\.example\.net:", lambda host: f"unix:{host[0]}", local)
    return yaml.safe_load(qs("serve", "--check", "--config", qs.file("qs.yaml", local)))


def shutdown_seconds(settings):
    return sum(int(settings[f"shutdown-{stage}"].removesuffix("s")) for stage in ("drain", "grace"))


def promtool(*args):
    result = subprocess.run(["promtool", *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_quick_start_works_and_only_its_root_knows_a_writer(qs):
    script = (REPOSITORY / "docs/operating.md").read_text().split("```")[1].removeprefix("sh\n")
    wait = "until [ $(grep -c 'gRPC listening' log) = 3 ]; do sleep 0.05; done"
    script = script.replace("sleep 2", wait)
    with contextlib.ExitStack() as stack:
        for port in ("7400", "7410", "7420"):
            # Bound but not listening, which keeps the port for the server.
            reserved = stack.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            script = script.replace(f":{port} ", f":{reserved.getsockname()[1]} ")
        shell = subprocess.Popen(
            ["bash", "-ec", f"exec >out 2>log\n{script}"],
            cwd=qs.directory,
            env=qs.environment | {"PATH": f"{qs.binary.parent}:{os.environ['PATH']}"},
            start_new_session=True,
        )
        stack.callback(os.killpg, shell.pid, signal.SIGKILL)
        assert shell.wait(PATIENCE) == 0, (qs.directory / "log").read_text()
        assert (qs.directory / "out").read_text() == "1\nhello"
        assert "token file" not in (qs.directory / "log").read_text()
        root, replica, proxy = re.findall(r"--listen (\S+)", script)
        put = ("put", "--token-file=read.token", "k", "v")
        assert "may not write" in qs.error(*put, "--server", root)
        for follower in (replica, proxy):
            assert "not know" in qs.error(
                "status", "--server", follower, "--token-file=write.token"
            )


def test_the_systemd_unit_outwaits_the_shutdown(qs):
    settings = check(qs, (DEPLOY / "qs.yaml").read_text())
    timeout = re.search(r"^TimeoutStopSec=(\d+)$", (DEPLOY / "qs.service").read_text(), re.M)
    assert int(timeout[1]) > shutdown_seconds(settings)


def test_the_image_overrides_no_setting_of_a_mounted_file():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert "QS_" not in dockerfile.split("\nFROM ")[-1]
    assert dockerfile.endswith('CMD ["serve"]\n')


def test_kubernetes_probes_the_admin_port_and_keeps_it_private(qs, root):
    objects = {o["kind"]: o for o in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
    settings = check(qs, objects["ConfigMap"]["data"]["qs.yaml"])
    admin = int(settings["admin-listen"].split(":")[1])
    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > shutdown_seconds(settings)

    container = pod["containers"][0]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in ("livenessProbe", "readinessProbe"):
        assert ports[container[probe]["httpGet"]["port"]] == admin
        assert root.wait_until_ready().admin(container[probe]["httpGet"]["path"]).status == 200
    assert admin not in [port["port"] for port in objects["Service"]["spec"]["ports"]]
    rules = objects["NetworkPolicy"]["spec"]["ingress"]
    assert ["from" in rule for rule in rules if {"port": admin} in rule["ports"]] == [True]


def test_alerts_use_metrics_that_exist(qs, root):
    promtool("check", "rules", DEPLOY / "alerts.yaml")
    qs.certificate("tls")
    metrics = (
        qs.follow(root, "proxy", tls_cert="tls.pem", tls_key="tls.key")
        .admin("/metrics")
        .body.decode()
    )
    used = set(re.findall(r"\bqs_\w+", (DEPLOY / "alerts.yaml").read_text()))
    assert used
    assert used <= set(re.findall(r"^qs_\w+", metrics, re.MULTILINE))


@pytest.mark.parametrize(
    ("series", "firing"),
    [
        ({"qs_ready": "1x60", "qs_age_seconds": "0x60", "qs_misses_total": "0+100x60"}, None),
        ({"qs_ready": "1x60", "qs_age_seconds": "0+60x60"}, "QsStale"),
        ({"qs_ready": "0x60", "qs_age_seconds": "0+60x60"}, "QsNotReady"),
        ({"qs_misses_total": "0+100x60", "qs_fetch_failures_total": "0+2x60"}, "QsFetchesFailing"),
        ({"qs_misses_total": "0+1000x60", "qs_fetch_failures_total": "0+2x60"}, None),
        ({"qs_deposed_by": "2x60"}, "QsDeposed"),
        ({"qs_deposed_by": "0x60"}, None),
        ({"qs_storage_failing": "1x60"}, "QsStorageFailing"),
        ({"qs_damaged": "0x60", "qs_repairs_total": "3x60", "qs_serving": "1x60"}, None),
        ({"qs_damaged": "0x39 1 0x20"}, "QsDamaged"),
        ({"qs_damaged": "0x60", "qs_repairs_total": "0x39 1x20"}, "QsDamaged"),
        ({"qs_damaged": "1x60", "qs_serving": "0x60"}, "QsDamaged QsStillDamaged"),
        ({"qs_ready": "1x60", "qs_serving": "0x60"}, "QsNotServing"),
        ({"qs_ready": "0x60", "qs_serving": "0x60"}, "QsNotReady"),
        ({"qs_refused_connections_total": "0+1x60"}, "QsRefusingConnections"),
        ({"qs_refused_connections_total": "0x42 9x20"}, None),
        ({"qs_grpc_over_limit_total": "0+1x60"}, "QsRefusingCalls"),
        ({"qs_reads_refused_total": "0+1x60"}, "QsRefusingReads"),
        ({"qs_reads_failed_total": "0+1x60"}, "QsReadsFailing"),
        ({"qs_reads_refused_total": "0x42 9x20", "qs_reads_failed_total": "0x42 9x20"}, None),
        ({"qs_refused_credentials_total": "0+1x60"}, "QsRefusingCredentials"),
        ({"qs_refused_credentials_total": "0x42 9x20"}, None),
        ({"qs_etcd_used_bytes": "90x60", "qs_etcd_quota_bytes": "100x60"}, "QsEtcdFilling"),
        ({"qs_etcd_used_bytes": "70x60", "qs_etcd_quota_bytes": "100x60"}, None),
        ({"qs_etcd_used_bytes": "90x60", "qs_etcd_quota_bytes": "0x60"}, None),
        ({EXPIRY: f"{30 * 86_400}x60"}, None),
        ({EXPIRY: f"{7 * 86_400}x60"}, "QsCertificateExpiring"),
        ({EXPIRY: "0x60"}, "QsCertificateExpiring QsCertificateAboutToExpire"),
    ],
)
def test_alerts_fire(qs, series, firing):
    query = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "45m",
        "exp_samples": [
            {"labels": f'{{alertname="{name}"}}', "value": 1} for name in (firing or "").split()
        ],
    }
    inputs = [{"series": name + '{db="a"}', "values": values} for name, values in series.items()]
    scenario = {
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [query]}],
    }
    promtool("test", "rules", qs.file("scenario.yaml", yaml.safe_dump(scenario)))
