"""Four models with wide states or pooled series. Each function that loads data credits their source."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

from benchmarks.cases import Case, table

WEEKS, HOURS, TEAMS, ROUNDS = 52, 168, 21, 68


def gasoline(barrels: Any) -> None:
    """A level, and a season of 52 weeks."""
    step_sd, noise_sd = sample("step_sd", dist.HalfNormal(0.1).expand([2])), sample("noise_sd", dist.HalfNormal(0.5))

    def step(state: tuple, barrels: Any) -> tuple:
        level = sample("level", dist.Normal(state[0], step_sd[0]))
        effect = sample("effect", dist.Normal(-state[1].sum(), step_sd[1]))
        sample("barrels", dist.Normal(level + effect, noise_sd), obs=barrels)
        return (level, jnp.append(effect, state[1][:-1])), None

    effects = sample("effects0", dist.Normal(0.0, 0.5).expand([WEEKS - 1]).to_event(1))
    scan(step, (sample("level0", dist.Normal(7.0, 2.0)), effects), barrels)


def load_gasoline() -> tuple:
    """US Energy Information Administration, via Hyndman and Athanasopoulos."""
    return (table("fpp2", "gasoline")["value"].to_numpy()[: 5 * WEEKS],)


def league(rounds: Any, teams: Any, goals: Any) -> None:
    """The drifting strengths of 21 teams. `teams` and `goals` have a row for the hosts, and one for their guests."""
    base, advantage = sample("base", dist.Normal()), sample("advantage", dist.Normal(0.0, 0.5))
    spread, step_sd = sample("spread", dist.HalfNormal(0.5)), sample("step_sd", dist.HalfNormal(0.05))

    def step(previous: Any, _: None) -> tuple:
        return (strength := sample("strength", dist.Normal(previous, step_sd).to_event(1))), strength

    first = sample("strength0", dist.Normal(0.0, spread).expand([TEAMS]).to_event(1))
    strength = scan(step, first, None, length=ROUNDS)[1]
    lead = strength[rounds, teams[0]] - strength[rounds, teams[1]]
    sample("scored", dist.Poisson(jnp.exp(base + advantage + lead)), obs=goals[0])
    sample("conceded", dist.Poisson(jnp.exp(base - lead)), obs=goals[1])


def load_league() -> tuple:
    """Deutscher Fussball-Bund, via Zeileis."""
    matches = table("vcd", "Bundesliga").query("2007 <= Year <= 2008")
    _, teams = np.unique(matches[["HomeTeam", "AwayTeam"]].to_numpy(str), return_inverse=True)
    rounds = (matches["Year"] - 2007) * (ROUNDS // 2) + matches["Round"] - 1
    return rounds.to_numpy(int), teams.reshape(-1, 2).T, matches[["HomeGoals", "AwayGoals"]].to_numpy(int).T


def stations(log_riders: Any) -> None:
    """Each of 20 stations has a level, six weekday effects and two scales, under shared priors."""
    typical, spread = sample("typical", dist.Normal().expand([6])), sample("spread", dist.HalfNormal(0.3).expand([6]))
    step_prior = dist.LogNormal(sample("log_step_sd", dist.Normal(-4.0, 1.0)), sample("variety", dist.HalfNormal(0.5)))
    each, days = plate("stations", log_riders.shape[1]), np.eye(7)[np.arange(len(log_riders)) % 7, 1:]
    with each:
        weekday = sample("weekday", dist.Normal(typical, spread).to_event(1))
        step_sd, noise_sd = sample("step_sd", step_prior), sample("noise_sd", dist.HalfNormal(0.3))
        first = sample("level0", dist.Normal(1.0, 1.5))

    def step(previous: Any, today: tuple) -> tuple:
        with each:
            level = sample("level", dist.Normal(previous, step_sd))
            sample("log_riders", dist.Normal(level + weekday @ today[0], noise_sd), obs=today[1])
        return level, None

    scan(step, first, (days, log_riders))


def load_stations() -> tuple:
    """Chicago Transit Authority, via Kuhn and Johnson (2019)."""
    days = table("modeldata", "Chicago").query("date >= '2015-03-01'")
    return (np.log(days.loc[:, "Austin":"California"].to_numpy()[:140]),)


def profile(y: Any) -> None:
    """Two series, each with a level and its own effect for each of the week's 168 hours."""
    step_sd, noise_sd = sample("step_sd", dist.HalfNormal(0.1)), sample("noise_sd", dist.HalfNormal(1.0))
    with plate("series", len(y)):
        effects = sample("effects", dist.Normal(0.0, 2.0).expand([HOURS]).to_event(1))
        level = step_sd * sample("steps", dist.Normal().expand(y.shape[1:]).to_event(1)).cumsum(1)
        sample("y", dist.Normal(level + effects[:, np.arange(y.shape[1]) % HOURS], noise_sd).to_event(1), obs=y)


def simulate_profile() -> tuple:
    steps, noise = np.random.default_rng(0).normal(size=(2, 2, 2 * HOURS))
    return (0.05 * steps.cumsum(1) + np.sin(np.arange(2 * HOURS) * np.pi / 12) + 0.3 * noise,)


WIDE_CASES = {
    model.__name__: Case(model, load)
    for model, load in [
        (gasoline, load_gasoline),
        (league, load_league),
        (stations, load_stations),
        (profile, simulate_profile),
    ]
}
