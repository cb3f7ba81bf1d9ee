"""The files in examples/deploy agree with the program."""

import re
import subprocess

import pytest
import yaml
from harness import REPOSITORY

DEPLOY = REPOSITORY / "examples/deploy"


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
    metrics = qs.follow(root, "proxy").admin("/metrics").body.decode()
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
        ({"qs_storage_failing": "1x60"}, "QsStorageFailing"),
    ],
)
def test_alerts_fire(qs, series, firing):
    query = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "45m",
        "exp_samples": [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else [],
    }
    inputs = [{"series": name + '{db="a"}', "values": values} for name, values in series.items()]
    scenario = {
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [query]}],
    }
    promtool("test", "rules", qs.file("scenario.yaml", yaml.safe_dump(scenario)))
