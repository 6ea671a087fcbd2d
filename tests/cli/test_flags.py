import re
from pathlib import Path

import pytest

from epp.cli import main
from epp.cli.flag_table import FLAGS
from epp.cli.flags import parse
from epp.config.resolved import MetricSpec
from epp.core.errors import SetupError
from epp.plugin.units import parse_duration, parse_quantity


def settings(line, **environ):
    return parse(line.split(), environ)


def test_the_defaults_are_upstreams():
    s = settings("")
    assert (s.grpc_port, s.grpc_health_port, s.metrics_port, s.pool_namespace) == (
        9002,
        9003,
        9090,
        "default",
    )
    assert (s.secure_serving, s.drain_timeout, s.v, s.scrape.interval) == (True, 30, 2, 0)
    assert s.warnings == s.notes == ()


def test_the_empty_arguments_of_kserves_template_are_passed_over(capsys):
    command = ["--pool-name", "p", "--zap-encoder", "json", "--grpc-health-port", "9003", "", "", "", ""]
    s = parse([*command, "--ha-enable-leader-election", "", "--cert-path", "", "--config-text", "x"], {})
    assert (s.pool_name, s.ha_enable_leader_election, s.cert_path, s.config_text) == ("p", True, None, "x")
    assert s.warnings == ()
    assert main(["", "--v=many"]) == 2
    assert "--v: 'many' is not a whole number" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["--v 4", "--v=4", "-v 4", "-v=4", "-v4", "--v 1 -v 4"])
def test_every_spelling_of_a_value(line):
    assert settings(line).v == 4


@pytest.mark.parametrize("dashes", ["-", "--"])
@pytest.mark.parametrize("separator", ["=", " "])
@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("pool-name", "a=b", "a=b"),
        ("pool-name", "-x", "-x"),
        ("grpc-port", "1234", 1234),
        ("drain-timeout", "1m30s", 90),
        ("upload-timeout", "250ms", 0.25),
        ("drain-delay", "0", 0),
        ("max-request-bytes", "2Mi", 2 << 20),
        ("metric-names", "llm-d,gie", ("llm-d", "gie")),
        ("config-file", "a.yaml", Path("a.yaml")),
    ],
)
def test_each_kind_of_value_in_each_of_gos_forms(dashes, separator, name, text, value):
    assert getattr(settings(f"{dashes}{name}{separator}{text}"), name.replace("-", "_")) == value


@pytest.mark.parametrize(
    ("texts", "value"), [("1 t T true True TRUE", True), ("0 f F false False FALSE", False)]
)
def test_each_of_gos_booleans(texts, value):
    for text in texts.split():
        assert settings(f"-emit-endpoint-scores={text}").emit_endpoint_scores is value


@pytest.mark.parametrize(
    "line", ["-emit-endpoint-scores", "--emit-endpoint-scores --v=3", "--emit-endpoint-scores --"]
)
def test_a_bare_boolean_is_true(line):
    assert (settings("").emit_endpoint_scores, settings(line).emit_endpoint_scores) == (False, True)


def test_a_repeated_list_adds_up_and_any_other_flag_keeps_its_last_value():
    s = settings("--metric-names v0.5 -metric-names=gie,v0.5, --grpc-port 1 -grpcPort=2")
    assert (s.metric_names, s.grpc_port) == (("v0.5", "gie"), 2)


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("poolName", "pool-name", "p"),
        ("poolNamespace", "pool-namespace", "n"),
        ("configFile", "config-file", "c"),
        ("configText", "config-text", "t"),
        ("destinationEndpointHintKey", "destination-endpoint-hint-key", "x-key"),
        ("DestinationEndpointHintMetadataNamespace", "destination-endpoint-hint-metadata-namespace", "n"),
        ("grpcPort", "grpc-port", "1"),
        ("grpcHealthPort", "grpc-health-port", "1"),
        ("metricsPort", "metrics-port", "1"),
        ("secureServing", "secure-serving", "false"),
        ("certPath", "cert-path", "c"),
        ("refreshMetricsInterval", "refresh-metrics-interval", "1s"),
        ("modelServerMetricsPort", "model-server-metrics-port", "1"),
        ("modelServerMetricsPath", "model-server-metrics-path", "/m"),
        ("modelServerMetricsScheme", "model-server-metrics-scheme", "https"),
        ("modelServerMetricsHttpsInsecureSkipVerify", "model-server-metrics-https-insecure-skip-verify", "f"),
        ("totalQueuedRequestsMetric", "total-queued-requests-metric", "m"),
        ("kvCacheUsagePercentageMetric", "kv-cache-usage-percentage-metric", "m"),
        ("loraInfoMetric", "lora-info-metric", "m"),
        ("healthChecking", "health-checking", "true"),
        ("enablePprof", "enable-pprof", "true"),
        ("refreshPrometheusMetricsInterval", "refresh-prometheus-metrics-interval", "1s"),
    ],
)
def test_each_old_spelling_means_what_the_new_one_does(old, new, text):
    assert settings(f"-{old}={text}") == settings(f"--{new}={text}") != settings("")


@pytest.mark.parametrize("line", ["--secure-serving=false", "-secureServing=F", "--secure-serving=0"])
def test_a_boolean_is_turned_off_with_an_equals_sign(line):
    assert settings(line).secure_serving is False


def test_a_boolean_followed_by_false_stays_true_with_a_warning():
    s = settings("--secure-serving false --metrics-endpoint-auth true --grpc-port 1")
    assert (s.secure_serving, s.metrics_endpoint_auth, s.grpc_port) == (True, True, 1)
    assert s.warnings == (
        "'--secure-serving false' means true, as in Go; to turn it off, write --secure-serving=false",
    )


def test_the_spellings_of_0_5():
    s = settings(
        "-poolName p -poolNamespace n --grpcPort 1 -configFile c -DestinationEndpointHintMetadataNamespace="
    )
    assert (s.pool_name, s.pool_namespace, s.grpc_port, s.config_file) == ("p", "n", 1, Path("c"))
    assert s.destination_endpoint_hint_metadata_namespace == ""


def test_the_old_metric_flags_lose_their_literal_quotes():
    argv = ['--total-queued-requests-metric="sglang:num_queue_reqs"', "--lora-info-metric", ""]
    assert parse(argv, {}).scrape.overrides == {"waiting": MetricSpec("sglang:num_queue_reqs"), "lora": None}


def test_the_environment_presets_flags_and_the_command_line_wins():
    s = settings(
        "--grpc-port 1", GRPC_PORT="2", GRPC_HEALTH_PORT="3", NAMESPACE="n", MODEL_SERVER_METRICS_PATH="/m"
    )
    assert (s.grpc_port, s.grpc_health_port, s.pool_namespace, s.scrape.path) == (1, 3, "n", "/m")


def test_a_service_link_in_the_environment_is_not_fatal():
    s = settings("", GRPC_PORT="tcp://127.0.0.1:80")
    assert (s.grpc_port, len(s.warnings)) == (9002, 1)


def test_a_selector_names_the_pool_after_the_deployment():
    line = "--endpoint-selector a=b --endpoint-target-ports 1,2 --endpoint-target-ports=2,3"
    s = settings(line, POD_NAME="my-epp-5d9c-x7k2")
    assert (s.pool_name, s.endpoint_target_ports) == ("my-epp", (1, 2, 3))


def test_each_setting_without_effect_gets_one_note():
    s = settings("--enable-pprof --zap-devel=false --secure-serving=false --cert-path c", LATENCY_X="1")
    subjects = [note.partition(" has no effect: ")[0] for note in s.notes]
    assert subjects == ["--enable-pprof", "--zap-devel", "--cert-path", "$LATENCY_X"]


def test_gos_cipher_names_become_openssls():
    names = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,TLS_AES_128_GCM_SHA256"
    s = settings(f"--tls-cipher-suites {names} --tls-cipher-suites TLS_RSA_WITH_AES_256_CBC_SHA")
    assert s.tls_cipher_suites == "ECDHE-RSA-AES128-GCM-SHA256:ECDHE-ECDSA-CHACHA20-POLY1305:AES256-SHA"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--pool-nam p", "unknown flag --pool-nam; did you mean --pool-name?"),
        ("--grpc-port", "--grpc-port needs a value"),
        ("--grpc-port 70000", "--grpc-port: 70000 is not a port"),
        ("--secure-serving=no", "neither true nor false"),
        ("--drain-timeout 30", "--drain-timeout: '30' is not a duration; write it with a unit"),
        ("--max-request-bytes 0", "above zero"),
        ("--bind-address 127.0.0.1:80", "without a port"),
        ("--metric-names=", "is not one of gie, llm-d, v0.5"),
        ("--tls-cipher-suites TLS_NONE", "not a cipher suite"),
        ("--config-file a --config-text b", "exclude each other"),
        ("--endpoint-selector a=b", "needs --endpoint-target-ports"),
        ("--metrics-client-ca-file ca", "needs --metrics-cert-dir"),
        ("--pool-name p stray", "unexpected argument 'stray'"),
    ],
)
def test_a_bad_command_line_names_the_flag_and_the_fix(line, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        settings(line)


def test_units():
    assert [parse_duration(t) for t in ("0", "50ms", "1m30s", "1.5h", "2000us")] == [0, 0.05, 90, 5400, 0.002]
    assert [parse_quantity(t) for t in ("7", "1k", "10MiB", "25MB", "1.5Ki", "1e3")] == [
        7,
        1000,
        10 << 20,
        25_000_000,
        1536,
        1000,
    ]


def test_help_is_short(capsys):
    assert main(["--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 60
    assert max(map(len, lines)) <= 100


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert main(["dmeo"]) == 2
    assert capsys.readouterr().err == "epp: unknown command 'dmeo'; try demo\n"


def test_every_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs/flags.md").read_text()
    assert [flag.name for flag in FLAGS if f"`--{flag.name}`" not in page] == []


def test_every_flag_of_the_contract_is_accepted(shared):
    tables = (
        (shared / "contract/flags.md").read_text().partition("## Flags")[2].partition("## Environment")[0]
    )
    names = set(re.findall(r"`--([a-z-]+)`", tables)) | set(
        re.findall(r"\| `([A-Z]?[a-z]+[A-Z][a-zA-Z]+)`", tables)
    )
    assert len(names) > 60
    assert names - {name for flag in FLAGS for name in (flag.name, flag.old)} == set()
