"""promtool runs each alert on series that must fire it, and on a healthy picker's."""

import subprocess
from pathlib import Path

import yaml

from epp.tools.testbed.fetch import tool

ALERTS = Path(__file__).parents[2] / "config/prometheus/alerts.yaml"
REQUESTS = 'inference_objective_request_total{model_name="m",priority="0"}'
ERRORS = 'inference_objective_request_error_total{{model_name="m",error_code="{}"}}'.format
FIRST_TOKEN = 'epp_request_ttft_seconds_bucket{{model_name="m",streaming="true",le="{}"}}'.format
LAG = 'epp_loop_lag_seconds_bucket{{le="{}"}}'.format
SHED = 'epp_shed_requests_total{{priority="{}"}}'.format
NEEDED = "epp_needed_replicas{}"
AT_ZERO = {"inference_pool_ready_pods{}": "0+0", 'inference_model_ready{model_name="m"}': "0+0"}

# Each series is `start+step`, once a minute. None leaves it out.
HEALTHY = {
    "up{}": "1+0",
    "inference_extension_info{}": "1+0",
    "process_cpu_seconds_total{}": "0+30",
    "epp_leader{}": "1+0",
    'epp_leader{instance="standby"}': "0+0",
    'epp_informer_age_seconds{kind="Pod"}': "40+0",
    'epp_plugin_faults_total{plugin_name="p"}': "3+0",
    "epp_stale_endpoints{}": "0+0",
    NEEDED: "2+0",
    'epp_needed_replicas{instance="standby"}': "0+0",
    'inference_model_ready{model_name="m"}': "1+0",
    'epp_endpoint_error_ratio{endpoint_name="e"}': "0.3+0",
    'epp_endpoint_speed_ratio{endpoint_name="e"}': "0.5+0",
    "epp_bypassed_seconds{}": "0+0",
    "epp_config_refused{}": "0+0",
    "epp_sharing_up{}": "1+0",
    "epp_served_endpoint_mismatches_total{}": "0+5",
    'epp_requests_finished_total{outcome="completed"}': "0+100",
    "inference_pool_ready_pods{}": "3+0",
    "inference_pool_average_queue_size{}": "40+0",
    'inference_pool_average_queue_size{instance="standby"}': "40+0",
    "inference_pool_average_kv_cache_utilization{}": "0.8+0",
    REQUESTS: "0+100",
    ERRORS("ModelServerError"): "0+4",
    FIRST_TOKEN("10"): "0+95",
    FIRST_TOKEN("15"): "0+100",
    FIRST_TOKEN("+Inf"): "0+100",
    LAG("0.1"): "0+230",
    LAG("1"): "0+240",
    LAG("+Inf"): "0+240",
    SHED(0): "7+0",
    # Other programs' troubles are not ours.
    'up{instance="other"}': "0+0",
    'process_cpu_seconds_total{instance="other"}': "0+600",
}
CASES = [
    (None, {}),
    (None, {ERRORS("BadRequest"): "0+500"}),
    (None, {"epp_leader{}": None, 'epp_leader{instance="standby"}': None}),
    ("EppUnreachable", {"up{}": "0+0", "inference_extension_info{}": "1 stale"}),
    ("EppNoEndpoints", AT_ZERO),
    # Idle; waking for four minutes; one request in three minutes; and a picker that is too old to say.
    (None, AT_ZERO | {NEEDED: "0+0"}),
    (None, AT_ZERO | {NEEDED: "0x15 1x4"}),
    ("EppNoEndpoints", AT_ZERO | {NEEDED: "0.01 0 0 " * 6 + "0.01 0 0"}),
    ("EppNoEndpoints", AT_ZERO | {NEEDED: None, 'epp_needed_replicas{instance="standby"}': None}),
    ("EppModelNotReady", {'inference_model_ready{model_name="m"}': "0+0"}),
    ("EppEndpointFailing", {'epp_endpoint_error_ratio{endpoint_name="e"}': "0.6+0"}),
    ("EppSlowEndpoint", {'epp_endpoint_speed_ratio{endpoint_name="e"}': "0.3+0"}),
    ("EppStaleEndpoints", {"inference_pool_ready_pods{}": "0+0", "epp_stale_endpoints{}": "3+0"}),
    ("EppHighErrorRate", {ERRORS("ModelServerError"): "0+6"}),
    (
        "EppHighErrorRate",
        {REQUESTS: None, ERRORS("ModelServerError"): None, ERRORS("ServiceUnavailable"): "0+1"},
    ),
    ("EppSlowFirstToken", {FIRST_TOKEN("10"): "0+80"}),
    ("EppLongQueues", {"inference_pool_average_queue_size{}": "51+0"}),
    ("EppKvCacheFull", {"inference_pool_average_kv_cache_utilization{}": "0.95+0"}),
    ("EppDiscoverySilent", {'epp_informer_age_seconds{kind="Pod"}': "0+60"}),
    ("EppNoLeader", {"epp_leader{}": "0+0"}),
    ("EppSharingDown", {"epp_sharing_up{}": "0+0"}),
    ("EppBypassed", {"epp_bypassed_seconds{}": "0+60"}),
    (None, {'epp_bypassed_seconds{instance="idle"}': "0+60"}),
    ("EppPicksIgnored", {"epp_served_endpoint_mismatches_total{}": "0+20"}),
    ("EppConfigRefused", {"epp_config_refused{}": "1+0"}),
    ("EppPluginFaults", {'epp_plugin_faults_total{plugin_name="p"}': "0+1"}),
    ("EppShedding", {SHED(-1): "0+1"}),
    ("EppLoopLag", {LAG("0.1"): "0+200"}),
    ("EppCpuSaturated", {"process_cpu_seconds_total{}": "0+55"}),
]


def promtool_case(alert, changes):
    series = []
    for name, values in (HEALTHY | changes).items():
        target = 'job="epp",' if "instance" in name else 'job="epp",instance="a",'
        if values:
            repeated = f"{values}x20" if "+" in values else values
            series.append({"series": name.replace("{", "{" + target), "values": repeated})
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    return {
        "name": f"{alert} {changes}",
        "interval": "1m",
        "input_series": series,
        "promql_expr_test": [check],
    }


def test_each_alert_fires_for_its_own_trouble_and_no_other(tmp_path):
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, _ in CASES if alert}
    suite = tmp_path / "suite.yaml"
    tests = [promtool_case(*case) for case in CASES]
    suite.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    for command in (["check", "rules", ALERTS], ["test", "rules", suite]):
        result = subprocess.run([tool("promtool"), *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_links_to_its_entry_in_the_runbook():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n### {rule['alert']}\n" in (ALERTS.parents[2] / page).read_text()
