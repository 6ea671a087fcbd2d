"""The fields of an `EndpointPickerConfig`, in all of its dialects."""

from typing import Any, Literal

from pydantic import Field

from epp.plugin import Params

GIE_API = "inference.networking.x-k8s.io/v1alpha1"
LLM_D_API = "llm-d.ai/v1alpha1"
LLM_D_APIS = (LLM_D_API, "llm-d.ai/v1")

Quantity = str | int | float


class Ref(Params):
    plugin_ref: str


class PluginEntry(Params):
    type: str = Field(min_length=1)
    name: str = Field(default="", description="What pluginRef calls it. The default is the type.")
    parameters: dict[str, Any] = Field(default_factory=dict)


class Member(Ref):
    weight: float | None = Field(default=None, description="For scorers. The default is 1.")


class ProfileEntry(Params):
    name: str = Field(min_length=1)
    plugins: tuple[Member, ...] = ()


class Detector(Params):
    """A reference to a detector, or the thresholds of GIE 1.2."""

    plugin_ref: str | None = None
    queue_depth_threshold: int | None = None
    kv_cache_util_threshold: float | None = None
    metrics_staleness_threshold: str | None = None


class RequestHandler(Params):
    parsers: tuple[Ref, ...] = ()
    propagate_priority: bool = Field(
        default=False, description="Writes the priority into the request's body."
    )
    compose_fairness_ids: bool = Field(default=False, alias="composeFairnessIDs")
    request_stream_usage: bool = False
    forward_input_control_headers: bool = False
    reject_client_prompt_ids: bool = Field(default=False, alias="rejectClientPromptIDs")
    trust_caller_fields: bool = False
    data_producers: tuple[Ref, ...] = ()


class DataSource(Ref):
    extractors: tuple[Ref, ...] = ()


class Discovery(Params):
    """llm-d's v1 has `endpoints.pluginRef` where v1alpha1 has `pluginRef`."""

    plugin_ref: str | None = None
    endpoints: Ref | None = None
    peers: Ref | None = None


class CrossReplica(Params):
    syncer_plugin_ref: str | None = None
    sync_interval: str | None = None
    publish_timeout: str | None = None


class DataLayer(Params):
    sources: tuple[DataSource, ...] = ()
    inject_defaults: bool = True
    discovery: Discovery = Discovery()
    cross_replica: CrossReplica = CrossReplica()
    peer_discovery: Ref | None = None
    cross_replica_syncer_plugin_ref: str | None = None
    cross_replica_sync_interval: str | None = None


class Band(Params):
    priority: int = 0
    max_bytes: Quantity | None = None
    max_requests: Quantity | None = None
    max_bytes_per_flow: Quantity | None = None
    max_requests_per_flow: Quantity | None = None
    default_request_ttl: str | None = Field(default=None, alias="defaultRequestTTL")
    fairness_policy_ref: str | None = None
    ordering_policy_ref: str | None = None


class FlowControl(Params):
    saturation_detector: Ref | None = None
    max_bytes: Quantity | None = None
    max_requests: Quantity | None = None
    default_request_ttl: str | None = Field(default=None, alias="defaultRequestTTL")
    no_endpoint_request_ttl: str | None = Field(default=None, alias="noEndpointRequestTTL")
    priority_bands: tuple[Band, ...] = ()
    default_priority_band: Band | None = None
    default_negative_priority_band: Band | None = None
    usage_limit_policy_plugin_ref: str | None = None
    band_selection_policy_plugin_ref: str | None = None
    enable_eviction: bool = False


class MetricsSection(Params):
    tpot_buckets: tuple[float, ...] = Field(default=(), alias="requestTPOTBuckets")
    itl_buckets: tuple[float, ...] = Field(default=(), alias="requestITLBuckets")


class Target(Params):
    name: str = Field(min_length=1, description="The name that the model server gets.")
    weight: int | None = Field(
        default=None, ge=0, le=1_000_000, description="Its share. With none, shares are equal."
    )


class ModelEntry(Params):
    """An alias, a canary or a priority for one model, as an InferenceModel gives."""

    name: str = Field(min_length=1, description="The name that clients send.")
    targets: tuple[Target, ...] = ()
    priority: int = Field(
        default=0, ge=-(2**31), lt=2**31, description="Higher goes first. Below 0 may be shed."
    )


class Objective(Params):
    """The priority of requests that name it in the objective header, as an InferenceObjective gives."""

    name: str = Field(min_length=1)
    priority: int = Field(ge=-(2**31), lt=2**31, description="Takes the place of the model's priority.")


class Document(Params):
    """Configures an Endpoint Picker: its plugins, and the profiles that run them."""

    api_version: Literal["llm-d.ai/v1alpha1", "llm-d.ai/v1", "inference.networking.x-k8s.io/v1alpha1"]
    kind: Literal["EndpointPickerConfig"]
    feature_gates: tuple[str, ...] = ()
    plugins: tuple[PluginEntry, ...] = ()
    scheduling_profiles: tuple[ProfileEntry, ...] = ()
    saturation_detector: Detector = Detector()
    parser: Ref | None = None
    request_handler: RequestHandler = RequestHandler()
    data_layer: DataLayer = DataLayer()
    flow_control: FlowControl = FlowControl()
    metrics: MetricsSection = MetricsSection()
    models: tuple[ModelEntry, ...] = ()
    objectives: tuple[Objective, ...] = ()
