"""A simulated run without random faults, whose queue a test can script."""

from hpcdispatch.journal import records as r
from hpcdispatch.manager.core import messages as m
from hpcdispatch.resources import Size

from simulate import Task, World

HOUR_LONG = Size(1, walltime=3600)


def tasks(count, seconds=1, kind="good", *, of=None, **options):
    """`of` has further fields of a `Task`."""
    return [Task(kind, seconds, options, **(of or {})) for _ in range(count)]


class Scenario(World):
    """Its jobs start as soon as they are submitted, unless their number is in `held`.

    `script` maps a kind of request to a function that takes the request, and answers in place of
    the queue. It may call `answer` for what the queue would have done.
    """

    def __init__(self, planned, size=HOUR_LONG, max_jobs=1, held=(), seed=0):
        self._plan, self.held, self.script = (planned, size, max_jobs), held, {}
        #: Each request to the queue, and the key of each task that started, in order.
        self.requests, self.starts = [], []
        super().__init__(seed)

    def plan(self):
        planned, size, self.max_jobs = self._plan
        self.sizes, self.faults_left, self.max_retries = {"cpu": size}, 0, 0
        return planned

    def run(self, request):
        self.requests.append((self.now, request))
        return self.script.get(type(request), self.answer)(request)

    def answer(self, request):
        answer = super().answer(request)
        if isinstance(request, m.Submit) and request.job.name in self.jobs:
            is_held = len(self.jobs) - 1 in self.held
            self.jobs[request.job.name].starts_at = float("inf") if is_held else self.now
        return answer

    def note_start(self, key):
        super().note_start(key)
        self.starts.append(key)

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.tick()
        raise AssertionError("the condition never came true")

    def run_to_end(self):
        """Unlike `play`, it leaves a run that stops as it is. Returns why it stopped, if it did."""
        self.run_until(lambda: self.manager.is_over)
        return self.manager.state.stopped and self.manager.state.stopped.message

    def times_of(self, kind):
        return [when for when, request in self.requests if isinstance(request, kind)]

    @property
    def notices(self):
        return "\n".join(each.message for each in self.manager_journal if type(each) is r.Notice)

    @property
    def state(self):
        return self.manager.state

    def count(self, status):
        return self.state.table.totals[status]

    @property
    def reasons(self):
        return [job.reason for job in self.manager.state.jobs.values() if job.id]
