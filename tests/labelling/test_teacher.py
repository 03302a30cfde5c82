import json
import threading
from contextlib import closing

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save_model

from siftline_central.config import ProjectSettings
from siftline_central.jobs import plan_job
from siftline_central.labelling.background import labelling
from siftline_central.labelling.settings import LabellingSettings
from siftline_central.labelling.standing import describe_labelling, labelling_status
from siftline_central.labelling.teachers import Teacher
from siftline_central.labelling.teaching import Teaching
from siftline_central.store.samples import LabelledBy
from siftline_central.training.job import run_job
from siftline_common.errors import InputError
from siftline_common.schema import Sequences
from tests.labelling.desk import labels, page, send
from tests.rigs import points, scenario, wait_until

MOODY = """
import os, pathlib, time

def teach(rows):
    mood = pathlib.Path(__file__).with_name("mood").read_text()
    if mood == "hang":
        time.sleep(1000)
    if mood == "crash":
        os._exit(3)
    if mood == "raise" or any(row["x0"] is None for row in rows):
        raise ValueError("no luck")
    names = {-1: "LEFT", 1: "right", 9: "zebra"}
    return [(names[row["x0"]], row["x1"]) for row in rows]
"""


def problems(store):
    return labelling_status(store)["teacher"]["problems"]


def test_a_teacher_that_raises_hangs_or_crashes_shows_in_status_and_loses_no_sample(
    store, tmp_path
):
    (tmp_path / "moody.py").write_text(MOODY)
    settings = LabellingSettings(f"{tmp_path}/moody.py:teach", teacher_timeout="2s")
    rows = [[-1, 1], [np.nan, 1], [1, 0.5], [9, 1], [1, 0.95], [1, 1]]
    with closing(Teaching(store, settings, threading.Event())) as teaching:
        sent = send(store, rows[:1])
        for mood, said in [
            ("raise", "ValueError: no luck"),
            ("hang", "answer within 2"),
            ("crash", "code 3"),
        ]:
            (tmp_path / "mood").write_text(mood)
            assert teaching.step(0) > 0
            assert said in problems(store)[0]
        (tmp_path / "mood").write_text("fine")
        sent += send(store, rows[1:]) + send(store, rows[:1], audit=0)
        while teaching.step(0) is not None:
            pass
    assert labels(store, sent) == ["left", None, None, None, "right", "right", None]
    assert describe_labelling(labelling_status(store))[1:] == [
        "Teacher: 3 samples are model-labelled; it was unsure of 1, and 0 wait",
        "Teacher: it failed on 1 sample, last with ValueError: no luck",
        "Teacher: 1 answer named no class, such as 'zebra'",
    ]


def test_a_teacher_that_cannot_load_leaves_the_page_working(store):
    send(store, points(5, seed=1).inputs)
    with labelling(store.folder, LabellingSettings("absent.py:teach")):
        wait_until(lambda: all(each.guess for each in page(store)))
        wait_until(lambda: "no such file" in str(labelling_status(store)["teacher"]))
    with labelling(store.folder, LabellingSettings()):
        wait_until(lambda: labelling_status(store)["teacher"] is None)


def test_a_teachers_labels_teach_and_are_in_none_of_the_evidence(store):
    data = points(400, seed=1)
    sent = send(store, data.inputs[:300]) + send(store, data.inputs[300:], audit=0)
    with store.transaction:
        store.samples.label(((position, "left") for position in sent), LabelledBy.TEACHER)
    settings: ProjectSettings = scenario().settings(1)[0]
    release = run_job(store, plan_job(settings, 2, 1)).release
    evidence = release.evidence
    assert (release.training_samples, release.outdated_samples) == (90 + 300, 0)
    assert release.scored_on == (evidence.older + evidence.fresh).labelled == 10
    assert evidence.taught.labelled == 90


@pytest.mark.parametrize(
    ("answer", "opinion"),
    [
        ("'a'", ("a", 1)),
        ("None", (None, 1)),
        ("np.int64(7)", ("7", 1)),
        ("(7, 0.25)", ("7", 0.25)),
        ("['a', 0.25]", ("a", 0.25)),
        ("{'a': 0.25, 'b': 0.75}", ("b", 0.75)),
        ("np.array([0.75, 0.25])", ("a", 0.75)),
        ("np.log([2, 6])", ("b", 0.75)),
    ],
)
def test_answers_are_read_in_each_form(tmp_path, answer, opinion):
    code = f"import numpy as np\ndef teach(batch): return [{answer}]\nteach.classes = 'a', 'b'"
    (tmp_path / "t.py").write_text(code)
    teacher = Teacher(f"{tmp_path}/t.py:teach", Sequences((2, 1)))
    assert teacher.opinions(np.zeros((1, 2, 1))) == [pytest.approx(opinion)]
    with pytest.raises(InputError, match="an answer for each of the 2 samples"):
        teacher.opinions(np.zeros((2, 2, 1)))


def test_an_onnx_file_teaches_if_it_takes_the_samples_as_they_are_and_names_its_classes(
    store, tmp_path
):
    layout, inputs, path = store.identity.layout, np.float32([[-2, 0], [2, 0]]), tmp_path / "t.onnx"

    def said():
        return [label for label, _ in Teacher(str(path), layout).opinions(inputs)]

    path.write_bytes(store.history.model(1))
    assert said() == ["left", "right"]

    source, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 2]) for n in "xy")
    weights = numpy_helper.from_array(np.float32([[1, -1], [0, 0]]), "w")
    graph = helper.make_graph(
        [helper.make_node("MatMul", "xw", "y")], "g", [source], [result], [weights]
    )
    save_model(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    with pytest.raises(InputError, match="needs the classes' names"):
        said()
    path.with_suffix(".classes").write_text(json.dumps(["right", "left"]))
    assert said() == ["left", "right"]
    with pytest.raises(InputError, match="wrap it in a Python function"):
        Teacher(str(path), Sequences((2, 1)))
