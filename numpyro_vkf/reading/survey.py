"""What goes into a run of a model, what comes out, and what runs have shown of its sites."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax import Array

from numpyro_vkf.reading.densities import Density

KEY = "random key"  # the input that predicted sites are drawn with
AHEAD = "elements ahead"  # an optional input: by site, a mask of the elements to draw from the model instead
INDICES = "plate indices"  # an optional input, in place of the survey's


class Site(NamedTuple):
    """What is known of a site without its values."""

    kind: str  # "latent", "observed", "deterministic" or "param"
    plates: dict[str, int]  # the axis of the value that each plate runs along
    event_dim: int = 0
    is_scanned: bool = False
    time_axis: int | None = None  # given where the site is a chain by itself
    is_discrete: bool = False
    scale: float = 1.0  # of a latent site's density
    options: Mapping[str, Any] = {}  # a param's keyword arguments


class Outputs(NamedTuple):
    """One run of the model, by site name."""

    values: dict[str, Any]  # of every site, as the model sees them
    unconstrained: dict[str, Array]
    densities: dict[str, Density]
    in_support: dict[str, Array]  # for observed sites, by element; true where masked
    masks: dict[str, Array]  # they broadcast against the values; for observed sites and masked latent ones
    corrections: dict[str, Array]  # subtract these from log q(unconstrained) for what the guide must report
    drawn: dict[str, Array]  # observed sites, with their elements ahead drawn from the model


@dataclass
class Survey:
    """What runs of a model have shown of its structure."""

    sites: dict[str, Site] = field(default_factory=dict)
    carry_transforms: dict[int, dict[int, Any]] = field(default_factory=dict)  # by scan, then by carry leaf
    plates: dict[str, int] = field(default_factory=dict)  # sizes
    predicted: frozenset[str] = frozenset()  # latent sites with no observed descendant
    has_placeholders: bool = False  # observations that their distribution rules out count as masked
    indices: Mapping[str, Array] = field(default_factory=dict)  # the members to use, by plate
    subsampled: dict[str, tuple[int, int]] = field(default_factory=dict)  # by plate: its size, and how many are used

    @property
    def series_scale(self) -> float:
        """How many series each one stands for."""
        return next((site.scale for site in self.sites.values() if site.scale != 1), 1.0)

    def named(self, kind: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind == kind]
