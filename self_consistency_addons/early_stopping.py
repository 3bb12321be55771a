"""`--early-stop`: sampling each problem only until its vote is clear."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from self_consistency import ABSTAIN, Engine, Finished, Ints, Plan, Quota, Request, Run, Tick, to_ballots
from self_consistency_addons.stopping_rule import beta_stop, samples_to_stop, sureness, top_two


def ballots_so_far(run: Run, problem: int, pool: int) -> tuple[Ints, NDArray[np.bool]]:
    """[1, pool] ballots in the samples' own order, never that of finishing, and which of them are there."""
    there = np.array([(problem, sample) in run.completions for sample in range(pool)])
    ballots = np.full((1, pool), ABSTAIN)
    ballots[0, there] = to_ballots(run.answers([Request(problem, n) for n in np.flatnonzero(there).tolist()]))
    return ballots, there


class StoppingQuota(Quota):
    """Wants a sample as soon as it is sure to be needed."""

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        self.full, self.threshold = Quota(run, plan), cast(float, plan.early_stop)

    def samples(self, problem: int) -> int:
        """The soonest that the vote can be clear: a sample that is not there yet is given to the leader."""
        ballots, there = ballots_so_far(self.run, problem, self.plan.samples)
        leader, runner_up = top_two(ballots)
        sure = sureness(leader + np.cumsum(~there), runner_up, self.plan.samples)
        needed = int(samples_to_stop(sure, self.threshold)[0])
        if self.threshold not in self.run.beta_thresholds:
            return needed
        # The samples that such a cache drew all still vote, and are enough.
        stored = int(np.cumprod(there).sum())
        return beta_stop(leader[0, :stored], runner_up[0, :stored], self.threshold) or max(needed, stored)

    def finished(self) -> list[int]:
        """Easy problems finish first, so those beyond a gap would flatter the result."""
        done = super().finished()
        gap = min(set(self.problems) - {*done, *self.run.refused}, default=math.inf)
        return [problem for problem in done if problem < gap]

    def draw(self, engine: Engine, queue: deque[Request], asked: set[Request], tick: Tick) -> Finished:
        def ask_for(requests: Iterable[Request]) -> None:
            new = [request for request in requests if request not in asked]
            asked.update(new)
            queue.extendleft(reversed(new))

        while queue:
            for request, completion in engine.generate(queue, tick):
                yield request, completion  # which the caller adds to the run
                more = [wanted for wanted in self.missing(request.problem) if wanted not in asked]
                # As a local batch drains, its rows are free and its steps are not. So a problem
                # that needs over half its pool gets the rest at once, not in many short rounds.
                draining = engine.in_lockstep and len(queue) < engine.batch_size // 4
                is_hard = more and (more[-1].sample or 0) >= self.plan.samples / 2
                ask_for(self.full.missing(request.problem) if draining and is_hard else more)
            # A late reply can change how earlier ones are read, as when it shows that they were thinking.
            ask_for(request for problem in self.problems for request in self.missing(problem))


def deciding_samples(run: Run, plan: Plan) -> list[Request] | None:
    """For one question whose samples all started together: those that settle it, if any do yet."""
    wanted = StoppingQuota(run, plan)
    if not wanted.missing(0):
        return wanted.voters(0)
    ballots, there = ballots_so_far(run, 0, plan.samples)
    leader, runner_up = top_two(ballots)
    is_out_of_reach = leader[0, -1] - runner_up[0, -1] > (~there).sum()
    return list(run.completions) if is_out_of_reach else None
