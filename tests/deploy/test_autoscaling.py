"""The files in config/autoscaling, on a real API server and in PromQL."""

import subprocess
from pathlib import Path

import yaml

from epp.tools.testbed.cluster import load_yaml
from epp.tools.testbed.fetch import tool

FOLDER = Path(__file__).parents[2] / "config/autoscaling"
KEDA, HPA, ADAPTER = load_yaml(*(FOLDER / f"{name}.yaml" for name in ("keda", "hpa", "prometheus-adapter")))
(TRIGGER,), (METRIC,) = KEDA["spec"]["triggers"], HPA["spec"]["metrics"]


def test_the_api_server_accepts_the_hpa(cluster, namespace):
    cluster.kubectl("apply", "-n", namespace.name, "--validate=strict", "-f", FOLDER / "hpa.yaml")
    target = "jsonpath={.spec.metrics[0].external.target.averageValue}"
    stored = cluster.kubectl("get", "hpa", "vllm", "-n", namespace.name, "-o", target)
    assert stored == f"{float(TRIGGER['metadata']['threshold']) * 1000:.0f}m"
    assert KEDA["spec"]["advanced"]["horizontalPodAutoscalerConfig"]["behavior"] == HPA["spec"]["behavior"]


def test_both_queries_add_up_the_pickers_of_one_pool(tmp_path):
    (rule,), metric = ADAPTER["rules"]["external"], METRIC["external"]["metric"]
    labels = metric["selector"]["matchLabels"] | {"namespace": "default"}
    matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
    adapted = (
        rule["metricsQuery"].replace("<<.Series>>", metric["name"]).replace("<<.LabelMatchers>>", matchers)
    )
    pickers = [
        ("default", "vllm", 1.5),
        ("default", "vllm", 2),
        ("default", "other", 7),
        ("other", "vllm", 9),
    ]
    series = [
        {
            "series": f'epp_needed_replicas{{namespace="{space}",name="{name}",pod="{i}"}}',
            "values": str(value),
        }
        for i, (space, name, value) in enumerate(pickers)
    ]
    checks = [
        {"expr": query, "exp_samples": [{"labels": labels, "value": value}]}
        for query, labels, value in (
            (TRIGGER["metadata"]["query"], "{}", 3.5),
            (adapted, '{name="vllm"}', 3.5),
            (f"count({rule['seriesQuery']})", "{}", 4),
        )
    ]
    suite = tmp_path / "suite.yaml"
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    suite.write_text(yaml.safe_dump({"tests": [test]}))
    result = subprocess.run([tool("promtool"), "test", "rules", suite], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
