"""Any job, to its result. The worker and the simulator both run this."""

from collections.abc import Callable

from siftline_central.jobs import Interim, Job, JobFailed, JobResult, TrainJob
from siftline_central.store.database import Store
from siftline_central.training.job import run_job
from siftline_common.errors import ReleaseError, SiftlineError


def attempt(store: Store, job: Job, hear: Callable[[Interim], None]) -> JobResult:
    if isinstance(job, TrainJob):
        try:
            return run_job(store, job, hear)
        except ReleaseError as error:
            return JobFailed(str(error), unfit=True)
    from siftline_central.training.study_job import run_study  # loads scikit-learn

    try:
        return run_study(store, job, hear)
    except SiftlineError as error:
        return JobFailed.of(error)
