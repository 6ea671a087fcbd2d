"""Reading a Prometheus metrics page, with the reference parser."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class Samples:
    """A metrics page. Names are those of samples, with their `_total`, `_count` or `_bucket`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        self.names = {sample.name for sample in self.samples}

    def find(self, name: str, /, **labels: str) -> list[Sample]:
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name: str, /, **labels: str) -> float | None:
        """The sum of the samples that carry these labels; None if there are none."""
        found = self.find(name, **labels)
        return sum(sample.value for sample in found) if found else None
