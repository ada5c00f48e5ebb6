"""What runs of a model have shown of its sites, apart from their values."""

from collections.abc import Collection, Iterable, Mapping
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
    values: range = range(0)  # that a discrete latent site can take, if they are few
    joint_dims: int = 0  # the last axes of an observed site, along which its numbers are not independent
    is_positive: bool = False  # a latent site, which may then be a scale
    has_sampler: bool = True  # for each of its elements; a factor or a density over a whole array has none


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
    summands: dict[str, str] = field(default_factory=dict)  # by the name of each, the site that it is a part of
    stacks: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by the name of each, the densities in it

    @property
    def series_scale(self) -> float:
        """How many series each one stands for."""
        return next((site.scale for site in self.sites.values() if site.scale != 1), 1.0)

    def named(self, kind: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind == kind]

    def site_name(self, density: str) -> str:
        """Of the site that a density belongs to, or of a stack's first."""
        density = self.stacks.get(density, [density])[0]
        return self.summands.get(density, density)

    def site_of(self, density: str) -> Site:
        return self.sites[self.site_name(density)]

    def is_prior(self, density: str) -> bool:
        """A factor's summands count as such: nothing tells those that hold observations from the others."""
        return self.site_of(density).kind == "latent" or self.stacks.get(density, [density])[0] in self.summands

    def terms(self, densities: Iterable[str]) -> list[str]:
        """Those that add up to the log joint, with summands and stacks in place of what they stand for."""
        covered = {*self.summands.values(), *(name for members in self.stacks.values() for name in members)}
        return [name for name in densities if name not in covered]

    def remaining(self, densities: Iterable[str], taken: Collection[str]) -> tuple[str, ...]:
        """Those that add up to the rest of the log joint, once some are `taken`. They are whole sites if possible."""
        used = {member for name in taken for member in self.stacks.get(name, [name])}
        split = {self.summands[name] for name in used if name in self.summands}
        whole = [name for name in densities if name not in used and name not in self.stacks]
        return tuple(x for x in whole if (self.summands[x] in split if x in self.summands else x not in split))

    def possible_time_axes(self, name: str, shape: tuple[int, ...]) -> list[int]:
        """For a site that no path shows it for, the longest first: a scan's, or any in no plate of latent sites."""
        site = self.site_of(name)
        if site.is_scanned or name in self.stacks:
            return [0] if shape else []
        of_latents = {plate for other in self.named("latent") for plate in self.sites[other].plates}
        taken = {axis for plate, axis in site.plates.items() if plate in of_latents}
        free = [axis for axis, size in enumerate(shape) if axis not in taken and size > 1]
        return sorted(free or range(len(shape)), key=lambda axis: -shape[axis])

    def likely_time_axis(self, name: str, shape: tuple[int, ...]) -> int | None:
        return next(iter(self.possible_time_axes(name, shape)), None)

    def declared_series(self) -> dict[str, int]:
        """The time axis of each inferred site that is in a scan, or is a random walk."""
        sites = {name: self.sites[name] for name in self.named("latent") if name not in self.predicted}
        return {name: site.time_axis for name, site in sites.items() if site.time_axis is not None}

    def plates_around_everything(self) -> list[str]:
        sampled = [self.sites[name] for name in self.named("latent") + self.named("observed")]
        return [plate for plate, size in self.plates.items() if size > 1 and all(plate in s.plates for s in sampled)]
