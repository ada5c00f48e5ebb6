"""What runs of a model have shown of its sites, apart from their values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array

INDICES = "plate indices"  # an optional input of a run, in place of the metadata's


class Site(NamedTuple):
    kind: str  # "latent", "observed", "deterministic" or "param"
    plates: dict[str, int]  # the axis of the value that each plate runs along
    event_dim: int = 0
    is_scanned: bool = False
    time_axis: int | None = None  # given where the site is a time series by itself
    is_discrete: bool = False
    scale: float = 1.0  # of a latent site's density
    options: Mapping[str, Any] = {}  # a param's keyword arguments


@dataclass
class SiteMetadata:
    """It says how to run the model, and the first runs fill in the rest."""

    has_placeholders: bool = False  # observations that their distribution rules out count as masked
    indices: Mapping[str, Array] = field(default_factory=dict)  # the members to use, by plate
    sites: dict[str, Site] = field(default_factory=dict)
    plates: dict[str, int] = field(default_factory=dict)  # sizes
    subsampled: dict[str, tuple[int, int]] = field(default_factory=dict)  # by plate: its size, and how many are used
    predicted: frozenset[str] = frozenset()  # latent sites with no observed descendant
    carry_transforms: dict[int, dict[int, Any]] = field(default_factory=dict)  # by scan, then by carry leaf

    @property
    def series_scale(self) -> float:
        """How many series each one stands for."""
        return next((site.scale for site in self.sites.values() if site.scale != 1), 1.0)

    def named(self, kind: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind == kind]

    def declared_series(self) -> dict[str, int]:
        """The time axis of each inferred site that is in a scan, or is a random walk."""
        sites = {name: self.sites[name] for name in self.named("latent") if name not in self.predicted}
        return {name: site.time_axis for name, site in sites.items() if site.time_axis is not None}

    def plates_around_everything(self) -> list[str]:
        sampled = [self.sites[name] for name in self.named("latent") + self.named("observed")]
        return [plate for plate, size in self.plates.items() if size > 1 and all(plate in s.plates for s in sampled)]
