"""What unspool aims at. Each target is a ratio within one run, or an amount of memory."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Target:
    what: str
    least: float | None = None
    most: float | None = None
    figures: dict = field(default_factory=dict)

    @property
    def bound(self):
        return f"at least {self.least:g}" if self.most is None else f"at most {self.most:g}"

    def is_met(self, figure):
        return figure >= self.least if self.most is None else figure <= self.most

    def record(self, subject, figure):
        self.figures[subject] = float(figure)
        verdict = "" if self.is_met(figure) else "  MISSED"
        print(f"  {self.what}, {subject}: {figure:.3g} ({self.bound}){verdict}")
        return figure

    def record_mean_of(self, each):
        if each.figures:
            self.record("geometric mean", statistics.geometric_mean(each.figures.values()))

    def misses(self):
        return [subject for subject, figure in self.figures.items() if not self.is_met(figure)]


MEAN_APPLICATION_LEAD = Target("Speed over the rival", least=6)
APPLICATION_LEAD = Target("Speed over the rival, each application", least=2.5)
MEAN_APPLICATION_GRADIENT = Target("Time of a gradient in values", most=3)
APPLICATION_GRADIENT = Target("Time of a gradient in values, each application", most=5)
APPLICATION_MEMORY = Target("Peak memory over the rival's", most=1)
COLD_SECONDS = Target("Seconds of a cold first gradient, beyond its run", most=5)
WARM_SECONDS = Target("Seconds of a warm first gradient, beyond its run", most=0.5)
MEAN_LEAD = Target("Speed over the fastest peer", least=6)
LEAD = Target("Speed over the fastest peer, each workload", least=2)
TUNED_C = Target("Time over tuned C", most=1.5)
NUMBA = Target("Speed of `jit` over Numba", least=1)
GRADIENT = Target("Time of `value_and_grad` over `jit`", most=3)
THREADS = Target("Speed on two threads over one", least=1.7)
WORK_GROWTH = Target("Work on 64 threads over that on two", most=2)
IDLE = Target("Cores in use while idle", most=0.01)
TIME_GROWTH = Target("Time for ten times the input", most=13)
MEMORY_GROWTH = Target("Memory for ten times the input", most=13)
COLD = Target("Cold first call over Warp's", most=0.5)
WARM = Target("Warm first call over the cold one", most=0.2)
REPEATS = Target("Numbers that differ between two runs", most=0)
TINY_CALL = Target("Time of a tiny call over JAX's", most=1)
WAVE_MEMORY = Target("Growth in MiB under a budget of 256", most=350)
WAVE_STEP = Target("Time of a checkpointed step over a stored one", most=2.5)
# The growth includes compiling the variant that checkpoints.
LOOP_MEMORY = Target("Growth in MiB under a budget of 64", most=96)
LOOP_ERROR = Target("Relative error after 100 million trips", most=1e-6)


def missed():
    """Where each target was missed."""
    return {t.what: t.misses() for t in globals().values() if isinstance(t, Target) and t.misses()}
