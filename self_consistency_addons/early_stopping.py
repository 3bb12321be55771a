"""`--early-stop`: sampling each problem only until its vote is clear."""

from __future__ import annotations

import math
from collections import deque
from itertools import takewhile

import numpy as np

from self_consistency import ABSTAIN, Engine, Finished, Plan, Quota, Request, Run, Tick, to_ballots
from self_consistency_addons.stopping_rule import samples_to_stop, top_two


def stopping_points(run: Run, problem: int, samples: int, threshold: float) -> tuple[int, int]:
    """The soonest that the vote can be confident, and that its leader can be out of reach.

    Samples are read in their own order, never that of finishing. One that is not there yet
    is taken to go to the leader.
    """
    there = np.array([(problem, sample) in run.completions for sample in range(samples)])
    ballots = np.full((1, samples), ABSTAIN)
    ballots[0, there] = to_ballots(run.answers([Request(problem, n) for n in np.flatnonzero(there).tolist()]))
    leader, runner_up = top_two(ballots)
    leader += np.cumsum(~there)
    out_of_reach = leader[0] - runner_up[0] > np.arange(samples)[::-1]
    out_of_reach[-1] = True
    return int(samples_to_stop(leader, runner_up, threshold)[0]), 1 + int(out_of_reach.argmax())


class StoppingQuota(Quota):
    """Wants a sample as soon as it is sure to be needed."""

    def __init__(self, run: Run, plan: Plan) -> None:
        super().__init__(run, plan)
        self.full = Quota(run, plan)

    def stops(self, problem: int) -> tuple[int, int]:
        return stopping_points(self.run, problem, self.plan.samples, self.plan.early_stop or 1)

    def samples(self, problem: int) -> int:
        return min(self.stops(problem))

    def voters(self, problem: int) -> list[Request]:
        confident, _ = self.stops(problem)
        return list(takewhile(self.run.completions.__contains__, self.full.voters(problem)[:confident]))

    def finished(self) -> list[int]:
        """Easy problems finish first, so those beyond a gap would flatter the result."""
        done = super().finished()
        gap = min(set(self.problems) - {*done, *self.run.refused}, default=math.inf)
        return [problem for problem in done if problem < gap]

    def draw(self, engine: Engine, queue: deque[Request], asked: set[Request], tick: Tick) -> Finished:
        for request, completion in engine.generate(queue, tick):
            yield request, completion  # which the caller adds to the run
            more = [wanted for wanted in self.missing(request.problem) if wanted not in asked]
            # As a local batch drains, its rows are free and its steps are not. So a problem
            # that needs over half its pool gets the rest at once, not in many short rounds.
            draining = engine.in_lockstep and len(queue) < engine.batch_size // 4
            if draining and more and (more[-1].sample or 0) >= self.plan.samples / 2:
                more = [wanted for wanted in self.full.missing(request.problem) if wanted not in asked]
            asked.update(more)
            queue.extendleft(reversed(more))
