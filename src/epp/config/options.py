"""How one picker process is set up. Each field is the flag of the same name."""

from dataclasses import dataclass, field
from pathlib import Path

from epp.config.resolved import FileDiscovery, KvEventSettings, ScrapeSettings
from epp.core.errors import SetupError


@dataclass(frozen=True, slots=True)
class Settings:
    pool_name: str = ""
    pool_namespace: str = "default"
    pool_group: str | None = None
    endpoint_selector: str = ""
    endpoint_target_ports: tuple[int, ...] = ()
    endpoints: str = ""
    endpoints_file: Path | None = None
    kubeconfig: str | None = None

    config_file: Path | None = None
    config_text: str | None = None
    shadow_config_file: Path | None = None
    shadow_sample: float = 1.0
    canary_config_file: Path | None = None
    canary_share: float = 0.05

    bind_address: str = ""
    grpc_port: int = 9002
    grpc_health_port: int = 9003
    metrics_port: int = 9090
    admin_port: int = 0
    transport: str = "auto"

    secure_serving: bool = True
    cert_path: Path | None = None
    enable_cert_reload: bool = True
    tls_min_version: str = ""
    tls_cipher_suites: str = ""
    metrics_endpoint_auth: bool | None = None
    """None is on if there is a cluster to ask."""
    metrics_cert_dir: Path | None = None
    metrics_client_ca_file: Path | None = None

    ha_enable_leader_election: bool = False
    ha_leader_label: str | None = None
    ha_leader_overlap: float = 0.0
    shared_state_url: str = field(default="", repr=False)
    shared_state_password_file: Path | None = None
    shared_state_ca_file: Path | None = None
    drain_timeout: float = 30.0
    drain_delay: float = 5.0

    kv_events: bool = True
    kv_events_port: int = 0
    kv_events_listen_port: int = 0

    eject_sick_pods: bool = True
    stall_timeout: float = 20.0

    max_request_bytes: int = 64 << 20
    max_buffered_bytes: int = 512 << 20
    max_loop_lag: float = 3.0
    upload_timeout: float = 300.0
    grpc_max_recv_msg_size: int = 0
    control_headers: tuple[str, ...] | None = None
    """None obeys both spellings."""
    disable_endpoint_subset_filter: bool = False
    emit_endpoint_scores: bool = False
    destination_endpoint_hint_key: str = "x-gateway-destination-endpoint"
    destination_endpoint_hint_metadata_namespace: str = "envoy.lb"

    metric_names: tuple[str, ...] = ()
    """With none, the config decides."""
    metrics_staleness_threshold: float = 2.0
    tracing: bool = False
    request_log: Path | None = None
    force_include_usage: bool = False
    record_trace: Path | None = None
    record_trace_max_bytes: int = 256 << 20
    v: int = 2
    zap_log_level: str | None = None
    zap_encoder: str | None = None
    zap_time_encoding: str | None = None

    scrape: ScrapeSettings = field(default_factory=ScrapeSettings)
    environ: dict[str, str] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()
    """Flags that probably do not say what was meant."""
    notes: tuple[str, ...] = ()
    """Flags and variables that have no effect here."""

    def file_discovery(self, configured: FileDiscovery | None) -> FileDiscovery | None:
        """The file of endpoints that `--endpoints-file` names, or else the config."""
        if self.endpoints_file and configured:
            raise SetupError("the config's file-discovery excludes --endpoints-file; keep one")
        return FileDiscovery(self.endpoints_file, watch=True) if self.endpoints_file else configured

    def kv_event_settings(self, configured: KvEventSettings) -> KvEventSettings:
        """Where KV events come from. A flag wins over the config."""
        if not self.kv_events:
            return KvEventSettings(discover=False)
        port, listen_port = self.kv_events_port, self.kv_events_listen_port
        if port or listen_port:
            return KvEventSettings(port=port, listen_port=listen_port, topic=configured.topic)
        return configured

    @property
    def buffer_budget(self) -> int:
        """The bytes of request bodies that may be held at once. The largest allowed request always fits."""
        return max(self.max_buffered_bytes, self.max_request_bytes)
