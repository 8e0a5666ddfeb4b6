"""Making one compile of the processes that torchrun started."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace

from qcompiler.config import Config
from qcompiler.distributed.crew import Crew
from qcompiler.distributed.ranks import Ranks, joined_ranks, launched
from qcompiler.errors import ConfigError
from qcompiler.ir.model import Model
from qcompiler.job.job import Job
from qcompiler.job.result import Result
from qcompiler.report.schema import Report
from qcompiler.runtime.store import digest

_COMPARED_SAMPLES = 16


def ranks_for(config: Config) -> contextlib.AbstractContextManager[Ranks]:
    return joined_ranks(config.device) if config.shard and launched() else contextlib.nullcontext(Ranks())


def shared(job: Job, ranks: Ranks, work: Callable[[Job], Result]) -> Result:
    """The result of the `work`, which the leader does with the help of the others."""
    if ranks.size == 1:
        return work(job)
    job = replace(job, crew=_crew(job, ranks))
    own: list[Result] = []

    def lead() -> tuple[Model, Report]:
        own.append(work(job))
        return own[0]._model, own[0].report

    model, report = job.crew.run(job, lead)
    return own[0] if own else Result(model, report, job.inputs, job.config.replaying(report.widths))


def _crew(job: Job, ranks: Ranks) -> Crew:
    """Each process has opened the job by itself. They go on together only if it is the same one."""
    own = _identity(job)
    theirs = ranks.broadcast(own)
    unlike = {key for key in own if own[key] != theirs[key]}
    if different := ranks.broadcast(ranks.merged(lambda: unlike, lambda first, second: first | second)):
        raise ConfigError(
            f"the processes of this job differ in their {' and '.join(sorted(different))}. Give each the same model, "
            "all of the data and the same options; or pass shard=False to have each compile alone."
        )
    methods = [search.method for search in job.config.searches_for_ranges] + [job.config.sensitivity.method]
    job.log.note(f"{ranks.size} processes shared the work.")
    return Crew(ranks, [job.data.origin, *filter(callable, methods)])


def _identity(job: Job) -> dict[str, str]:
    """Folders and functions are each process's own."""
    data = job.data
    plain = job.config.model_dump(exclude={"target", "cache", "dump", "device", "refinement"}, warnings=False)
    options = json.dumps([plain, job.target.name], default=lambda item: type(item).__name__, sort_keys=True)
    return {
        "model": digest(job.source, None),
        "data": repr((len(data), digest(None, data.sample(_COMPARED_SAMPLES)))),
        "options": options,
    }
