"""The live shell's hold on its training worker."""

from contextlib import closing

from siftline_central import service
from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job


def test_a_retrain_that_makes_no_progress_fails_once(tmp_path, monkeypatch):
    news = []
    with closing(service.Trainer(tmp_path / "store", news.append)) as trainer:
        trainer.start(plan_job(ProjectSettings(), 1))
        trainer.poll()
        assert news == []
        monkeypatch.setattr(service, "_SILENT_WORKER_H", 0)  # the worker is still loading torch
        trainer.poll()
        trainer.poll()
    assert [failure.reason for failure in news] == ["training made no progress for 0 hours"]
