"""How labelling stands, for `status` and the Labelling page."""

import time
from typing import Any

from siftline_central.labelling import audit
from siftline_central.labelling.teaching import Progress
from siftline_central.store.database import Store
from siftline_central.store.samples import LabelledBy
from siftline_common.units import format_duration

_COUNTED = 100_000
_BEHIND_S = 600.0


def labelling_status(store: Store) -> dict[str, Any]:
    total, labelled, _ = store.samples.counts()
    by = {str(by): sum(store.samples.label_counts(by).values()) for by in LabelledBy}
    sight = audit.sight(store)
    return {
        "unlabelled": total - labelled,
        "labelled_by": by,
        "gate_labels": sight.labelled,
        "gate_lacks": sight.lacking,
        "audit_waiting": sight.waiting,
        "audit_passed_over": sight.passed_over,
        "gate": _describe_sight(sight),
        "teacher": _teacher_status(store, by[LabelledBy.TEACHER]),
    }


def describe_labelling(status: dict[str, Any]) -> list[str]:
    teacher = status["teacher"]
    lines = [status["gate"]]
    if teacher:
        lines += [teacher["summary"], *(f"Teacher: {problem}" for problem in teacher["problems"])]
    return lines


def _describe_sight(sight: audit.Sight) -> str:
    text = "The gate has the labels that it needs"
    if sight.lacking:
        text = f"The gate lacks {_some(sight.lacking, 'label')} of audit samples; "
        text += "they head the labelling queue" if sight.waiting else "sites have yet to send them"
    if sight.passed_over:
        drawn = sight.passed_over + sight.labelled
        text += (
            f". People skipped or deleted {sight.passed_over:,} of {drawn:,} audit samples, so "
            f"accuracy on them may be off by up to {100 * sight.passed_over / drawn:.0f} points"
        )
    return text


def _teacher_status(store: Store, labelled: int) -> dict[str, Any] | None:
    progress = Progress.of(store)
    if not progress.teacher:
        return None
    waiting, first_at = progress.backlog(store, _COUNTED)
    behind_s = time.time() - first_at if first_at else 0
    strangers = _some(progress.strangers, "answer")
    problems = [
        progress.problem,
        behind_s > _BEHIND_S and f"it is {format_duration(behind_s)} behind",
        progress.failed
        and f"it failed on {_some(progress.failed, 'sample')}, last with {progress.last_failure}",
        progress.strangers and f"{strangers} named no class, such as {progress.last_stranger!r}",
    ]
    return {
        "name": progress.teacher,
        "model_labelled": labelled,
        "unsure": progress.unsure,
        "waiting": waiting,
        "problems": [problem for problem in problems if problem],
        "summary": f"Teacher: {labelled:,} samples are model-labelled; it was unsure of "
        f"{progress.unsure:,}, and {waiting:,}{' or more' * (waiting == _COUNTED)} wait",
    }


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
