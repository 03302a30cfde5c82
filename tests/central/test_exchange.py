import csv
import json
import shutil
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from siftline_central import project
from siftline_central.cli import main
from siftline_central.config import ProjectSettings
from siftline_central.exchange import importing, label_studio
from siftline_central.exchange.listing import Filter
from siftline_central.exchange.writing import export_samples
from siftline_central.invites import read_site_list
from siftline_central.store.commands import Import
from siftline_central.store.database import Identity, Store
from siftline_central.store.edits import Action, Change, EditSamples, NameClass
from siftline_central.store.samples import LabelledBy
from siftline_central.store.sites import Site
from siftline_common.config import load_settings
from siftline_common.protocol.parcels import Sample
from siftline_common.samples import sheets
from siftline_common.samples.readers import Dataset, read_data
from siftline_common.schema import Column, Images, Sequences, Table
from tests.rigs import mails, points

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 8), dtype=np.uint8)
TABLE = Table((Column("t"), Column("wind", ("N", "=S"))), "state")
ROWS = np.array([[-1.5, 1], [np.nan, 0], [1e-7, 0], [3, 1]], np.float32)
AWKWARD = ["../up", "a/b", "a", "A", "..", "dot.", "crème", "猫", "_unlabelled", "train", "CON"]
AWKWARD += ["100%", "%41", "é" * 200, "=1+1", "-", "NA", "$x", "a;=1", "a;'@b"]


def make(folder, layout, inputs, labels, classes=("cat", "dog")):
    """Site gate has sent the samples. The last is model-labelled, and the first is for audit."""
    nothing = Dataset(layout, inputs[:0], np.empty(0, object))
    project.create_project(folder, nothing, ProjectSettings(), 0, classes)
    with project.open_store(folder) as store, store.transaction:
        store.sites.save(Site(1, "gate", "g", bytes(32), samples=len(labels)))
        for i, label in enumerate(labels):
            sample = Sample(i, inputs[i].tobytes(), label, None if i else 2)
            store.samples.add(
                1, 1, [sample], 0, LabelledBy.TEACHER if i == len(labels) - 1 else None
            )
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    make(folder / "photos", Images((8, 8)), PIXELS, [None, None, "cat", "dog"])
    make(folder / "table", TABLE, ROWS, [None, "007", "@ok", "007"], ("007", "@ok"))
    return folder


@pytest.fixture(autouse=True)
def _here(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def central(*arguments, code=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def labels(folder):
    with project.open_store(folder) as store:
        return [(each.sample.label, each.labelled_by) for each in store.samples.after()]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def save(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def move(path, name):
    (folder := path.parent.parent / name).mkdir(exist_ok=True)
    return path.rename(folder / path.name)


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_exported_images_read_back_the_same(tmp_path, name):
    central("export", "photos", "--samples", name, "--only", "labelled", "--site", "gate")
    data = read_data(tmp_path / name).train
    assert (data.inputs == PIXELS[2:3]).all()
    assert data.labels.tolist() == ["cat"]


@pytest.mark.parametrize(
    ("folder", "option", "name"),
    [
        ("photos", "--samples", "out"),
        ("photos", "--samples", "out.npz"),
        ("photos", "--labels", "out.csv"),
        ("table", "--samples", "out.csv"),
    ],
)
def test_an_untouched_round_trip_changes_nothing_and_undoes_nothing(tmp_path, folder, option, name):
    central("export", folder, option, name)
    with project.open_store(tmp_path / folder) as store, store.transaction:
        store.samples.label([(1, "later"), (3, "later")])
        store.samples.label([(4, "later")], LabelledBy.TEACHER)
    before = labels(tmp_path / folder)
    assert "keep that label: 3" in central("import", folder, name)
    assert labels(tmp_path / folder) == before
    central("import", folder, name, "--confirm")
    assert labels(tmp_path / folder)[0] == (None, None)
    assert labels(tmp_path / folder)[3] in [("dog", "operator"), ("007", "operator")]


def test_sorting_files_changes_labels_and_adds_only_what_is_new(tmp_path):
    central("export", "photos", "--samples", "out")
    out = tmp_path / "out"
    first, second = sorted((out / "_unlabelled").iterdir())
    (cat,), (dog,) = (out / "cat").iterdir(), (out / "dog").iterdir()
    assert "model-labelled" in dog.name
    shutil.copy(first, out / "dog" / f"Copy of {first.name}")
    move(second, "Cat").rename(out / "Cat" / "renamed.png")
    move(cat, "_unlabelled")
    Image.fromarray(PIXELS[7]).save(out / "dog" / "new.png")
    (out / "dog" / "broken.png").write_text("no image")
    central("import", "photos", "out", "--dry-run")
    assert len(labels(tmp_path / "photos")) == 4
    person, model = "operator", "teacher"
    wanted = [("dog", person), ("cat", person), (None, None), ("dog", model), ("dog", person)]
    for told in ("2 labels set, 1 samples added, 1 labels removed", "0 labels set, 0 samples"):
        said = central("import", "photos", "out")
        assert told in said
        assert "broken.png" in said
        assert labels(tmp_path / "photos") == wanted


def test_one_sample_in_two_classes_is_refused_whole(tmp_path):
    central("export", "photos", "--samples", "out")
    before = labels(tmp_path / "photos")
    first, second = sorted((tmp_path / "out/_unlabelled").iterdir())
    move(first, "cat")
    shutil.copy(move(second, "cat"), tmp_path / "out/dog")
    assert "different labels" in central("import", "photos", "out", code=2)
    assert labels(tmp_path / "photos") == before


def test_any_label_survives_as_a_folder_and_as_a_cell(tmp_path):
    pixels = np.arange(len(AWKWARD), dtype=np.uint8).repeat(64).reshape(-1, 8, 8)
    make(tmp_path / "odd", Images((8, 8)), pixels, AWKWARD)
    central("export", "odd", "--samples", "out", "--labels", "out.csv")
    names = [path.name for path in (tmp_path / "out").iterdir()]
    assert len({name.casefold() for name in names}) == len(AWKWARD) + 3
    assert not [name for name in names if name[0] == "." or name[-1] == "." or name == "CON"]
    assert set(AWKWARD) - set(read_data(tmp_path / "out").train.labels) == {"é" * 200}
    cells = [part for row in rows_of(tmp_path / "out.csv") for c in row for part in c.split(";")]
    assert not [cell for cell in cells if cell[:1] in tuple("=+-@")]
    for name in ("out", "out.csv"):
        with project.open_store(tmp_path / "odd") as store, store.transaction:
            store.samples.add(0, 0, [Sample(i, b"", x) for i, x in enumerate(AWKWARD)], 0)
            store.samples.label((position + 1, "cat") for position in range(len(AWKWARD)))
        central("import", "odd", name, "--confirm")
        assert [label for label, _ in labels(tmp_path / "odd")][: len(AWKWARD)] == AWKWARD


def test_a_table_comes_back_from_a_spreadsheet(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(sheets.read_sheets, "__defaults__", (1,))
    monkeypatch.setattr(importing, "_PAGE_SAMPLES", 1)
    central("export", "table", "--samples", "out.csv")
    header, *rows = rows_of(tmp_path / "out.csv")
    assert header[:5] == ["siftline_id", "t", "wind", "state", "siftline_labelled_by"]
    assert [row[1:5] for row in rows[::3]] == [
        ["-1.5", "'=S", "", ""],
        ["3.0", "'=S", "007", "model-labelled"],
    ]
    data = read_data(tmp_path / "out.csv", label="state").train
    assert [column.name for column in data.layout.columns] == ["t", "wind"]
    assert data.labels.tolist() == [None, "007", "@ok", "007"]

    rows = [[{"007": "7", "-1.5": "-1,5"}.get(cell, cell) for cell in row] for row in rows]
    rows[0][3], rows[2][3] = "7", "#N/A"
    added = [["", "2,5", "N", "@OK"], ["", "2,5", "N", "@OK"]]
    save(tmp_path / "out.csv", [header, *rows[::-1], *added], "utf-16", delimiter=";")
    wanted = [("007", "operator"), ("007", "site"), ("@ok", "site"), ("007", "teacher")]
    for _ in range(2):
        central("import", "table", "out.csv")
        assert labels(tmp_path / "table") == wanted + [("@ok", "operator")] * 2


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["id", "label"], ["1", "cat"]], "no column 'siftline_id'"),
        ([["siftline_id", "label"], ["1.2E+3", "cat"]], "line 2: '1.2E+3' is not a sample id"),
        ([["siftline_id", "kind"], ["sl-a-1-abcd", "cat"]], "name it with --label"),
        ([["sample", "label"], ["sl-a-1-abcd", "cat"]], "line 2: it was exported from another"),
    ],
)
def test_a_bad_list_of_labels_is_refused(tmp_path, rows, cause):
    save(tmp_path / "in.csv", rows)
    assert cause in central("import", "photos", "in.csv", code=2)


def test_another_projects_export_is_recognised_and_may_be_added(tmp_path):
    make(tmp_path / "other", Images((8, 8)), PIXELS, [])
    central("export", "photos", "--samples", "out")
    assert "--as-new" in central("import", "other", "out", code=2)
    for _ in range(2):
        central("import", "other", "out", "--as-new")
        found = sorted(labels(tmp_path / "other"), key=str)
        assert found == [("cat", "operator"), ("dog", "teacher"), (None, None), (None, None)]


def test_a_models_labels_replace_no_persons_and_never_measure(tmp_path):
    central("export", "photos", "--labels", "out.csv")
    header, *rows = rows_of(tmp_path / "out.csv")
    save(tmp_path / "in.csv", [header[:2], *([row[0], "bird"] for row in rows)])
    assert "2 labels set" in central("import", "photos", "in.csv", "--model-labelled")
    wanted = [(None, None), ("bird", "teacher"), ("cat", "site"), ("bird", "teacher")]
    assert labels(tmp_path / "photos") == wanted


def test_a_deleted_sample_does_not_come_back_with_its_export(tmp_path):
    central("export", "photos", "--samples", "out")
    first, second = sorted((tmp_path / "out/_unlabelled").iterdir())
    assert "Deleted 2" in central("delete", "photos", "--sample", first, "--sample", 2)
    assert "no sample 2" in central("delete", "photos", "--sample", 3, "--sample", 2, code=2)
    move(second, "cat")
    assert "2 no longer stored" in central("import", "photos", "out")
    assert "no site 'gaet'" in central("delete", "photos", "--site", "gaet", code=2)
    central("delete", "photos", "--site", "gate", code=1)  # nobody answers its question
    assert len(labels(tmp_path / "photos")) == 2
    central("delete", "photos", "--site", "gate", "--yes")
    assert json.loads(central("status", "photos", "--json"))["sites"]["gate"]["samples"] == 0


def test_a_deleted_sample_does_not_come_back_with_its_original(tmp_path):
    (tmp_path / "in/cat").mkdir(parents=True)
    Image.fromarray(PIXELS[7]).save(tmp_path / "in/cat/mine.png")
    central("import", "photos", "in")
    central("delete", "photos", "--sample", 5)
    Image.fromarray(PIXELS[6]).save(tmp_path / "in/cat/next.png")
    assert "1 samples added, 1 no longer stored" in central("import", "photos", "in")
    assert "1 samples added, 1 unchanged" in central("import", "photos", "in", "--as-new")


def test_what_the_labelling_page_has_deleted_or_added_shows_in_an_export(tmp_path):
    central("export", "photos", "--samples", "before")
    project.run_command(tmp_path / "photos", EditSamples([Change(2, Action.DELETE)]))
    project.run_command(tmp_path / "photos", NameClass("bird"))
    assert "Wrote 3 samples" in central("export", "photos", "--samples", "after")
    assert (tmp_path / "after/bird").is_dir()
    move(max((tmp_path / "before/_unlabelled").iterdir()), "cat")
    assert "1 no longer stored" in central("import", "photos", "before")


def test_a_new_row_takes_no_label_from_an_equal_one(tmp_path):
    rows = [["t", "wind", "state"], ["3", "=S", "@ok"], ["", "N", "@ok"], ["", "N", "007"]]
    save(tmp_path / "in.csv", [*rows, ["-", "", ""]])
    wanted = [(None, None), ("007", "site"), ("@ok", "site"), *[("@ok", "operator")] * 2]
    for told in ("1 labels set, 1 samples added, 1 unchanged", "0 samples added, 3 unchanged"):
        assert told in central("import", "table", "in.csv")
        assert labels(tmp_path / "table") == wanted


def test_imported_labels_bring_a_retrain(rig):
    rig, data = rig(retraining__policy="auto", rounds=None), points(100, seed=1)
    pairs = list(zip(map(np.ndarray.tobytes, data.inputs), data.labels, strict=True))
    for first_id, model, decided in ((1000, True, []), (2000, False, ["retrain"])):
        rig.fleet.command(Import(samples=[(*pair, model) for pair in pairs], first_id=first_id))
        rig.wait(600)
        assert rig.decided()[:1] == decided


def test_a_list_of_sites_may_have_notes(tmp_path):
    save(tmp_path / "in.csv", [["Site", "Username", "Remarks"], ["Su\u0308d ", "s", "roof"]])
    assert read_site_list(tmp_path / "in.csv")["Süd"].username == "s"


def test_filters_narrow_an_export(tmp_path):
    def positions(*options):
        central("export", "photos", "--labels", "out.csv", *options)
        rows = rows_of(tmp_path / "out.csv")[1:]
        (tmp_path / "out.csv").unlink()
        return [int(row[0].split("-")[2]) for row in rows]

    assert positions("--only", "unlabelled") == [1, 2]
    assert positions("--only", "unlabelled", "--last", 1) == [2]
    assert positions("--only", "unlabelled", "--only", "audit") == [1]
    assert positions("--class", "Dog") == positions("--only", "model-labelled") == [4]
    assert positions("--site", "initial") == []


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "out.npz").write_text("precious")
    assert "exists already" in central("export", "photos", "--samples", "out.npz", code=2)


def test_sparse_rows_go_out_with_their_stamps(tmp_path):
    data = mails(3)
    with closing(Store(tmp_path / "store.db", Identity("p", bytes(32), data.layout))) as store:
        samples = [Sample(i, data.inputs[i].tobytes(), "not spam") for i in range(3)]
        store.samples.add(0, 0, samples, 0, LabelledBy.TEACHER)
        export_samples(store, tmp_path / "out.svm", Filter())
    entries = list(importing.entries.array_entries(tmp_path / "out.svm", data.layout, []))
    assert [(e.id.position, e.untouched, e.model_labelled) for e in entries] == [
        (position, True, True) for position in (1, 2, 3)
    ]
    assert (entries[2].sample() == data.inputs[2]).all()


def annotation(label, **more):
    result = {"from_name": "label", "to_name": "sample", "type": "choices"}
    return {"result": [result | {"value": {"choices": [label]}}], **more}


def test_label_studio_gets_guesses_but_none_for_an_audit_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(label_studio, "_FILE_TASKS", 2)
    settings = load_settings(ProjectSettings, None, [("training.steps", 40)])
    project.create_project(tmp_path / "sides", points(100), settings, 0)
    with project.open_store(tmp_path / "sides") as store, store.transaction:
        row = np.float32([3, 0]).tobytes()
        store.samples.add(0, 1, [Sample(-1, row, None, 3), Sample(-2, row, None)], 0)
        store.samples.add(0, 1, [Sample(-3, row, "<$up>")], 0, LabelledBy.TEACHER)
    central("export", "sides", "--label-studio", "ls", "--last", 3)
    audit, selected, taught = (
        task for n in (1, 2) for task in json.loads((tmp_path / f"ls/tasks-{n}.json").read_text())
    )
    assert audit["data"]["sample"] == {"x0": "3.0", "x1": "0.0"}
    assert audit["predictions"] == []
    assert selected["predictions"][0]["result"] == annotation("right")["result"]
    assert taught["predictions"][0]["model_version"] == "model-labelled"
    config = ElementTree.parse(tmp_path / "ls/config.xml").getroot()
    assert [each.get("value") for each in config.iter("Choice")] == ["left", "right", "<%24up>"]
    assert "0 labels set" in central("import", "sides", "ls/tasks-2.json")
    taught["annotations"] = taught["predictions"]
    (tmp_path / "done.json").write_text(json.dumps([taught]))
    central("import", "sides", "done.json")
    assert labels(tmp_path / "sides")[-1] == ("<$up>", "operator")


@pytest.mark.parametrize("short", [False, True])
def test_annotations_come_back_from_label_studio(tmp_path, short):
    central("export", "photos", "--label-studio", "ls")
    tasks = json.loads((tmp_path / "ls/tasks-1.json").read_text())
    assert tasks[0]["data"]["sample"].startswith("data:image/png;base64,iVBOR")
    assert tasks[1]["predictions"] == []  # a blank release has no guess
    given = [["cat"], [], ["dog", "bird"], ["dog"]]
    done = [
        task["data"] | {"id": 1, "label": label, "annotator": 1}
        for task, some in zip(tasks, given, strict=True)
        for label in some
    ]
    if not short:
        skipped = annotation("bird", was_cancelled=True)
        done = [
            task | {"id": 1, "predictions": [7], "annotations": [skipped, *map(annotation, some)]}
            for task, some in zip(tasks, given, strict=True)
        ]
    (tmp_path / "done.json").write_text(json.dumps(done), "utf-8-sig")
    assert "annotations disagree" in central("import", "photos", "done.json")
    wanted = [("cat", "operator"), (None, None), ("cat", "site"), ("dog", "operator")]
    assert labels(tmp_path / "photos") == wanted
    (tmp_path / "done.json").write_text(json.dumps(done)[:-9])
    assert "not Label Studio's JSON" in central("import", "photos", "done.json", code=2)


def test_a_later_export_from_label_studio_undoes_no_correction(tmp_path):
    def annotate(folder):
        central("export", "photos", "--label-studio", folder)
        task = json.loads((tmp_path / folder / "tasks-1.json").read_text())[1]
        (tmp_path / "done.json").write_text(json.dumps(task | {"annotations": [annotation("cat")]}))
        assert "1 labels set" in central("import", "photos", "done.json")

    annotate("first")
    project.run_command(tmp_path / "photos", EditSamples([Change(2, label="dog", was="cat")]))
    assert "keep that label: 1" in central("import", "photos", "done.json")
    assert labels(tmp_path / "photos")[1] == ("dog", "operator")
    annotate("second")  # whoever did this one saw the correction


def test_sequences_go_to_label_studio_as_series(tmp_path):
    steps = np.float32([[[0.1, 5], [np.nan, 6]]])
    make(tmp_path / "motion", Sequences((2, 2)), steps, [None])
    central("export", "motion", "--label-studio", "ls")
    (task,) = json.loads((tmp_path / "ls/tasks-1.json").read_text())
    assert task["data"]["sample"] == {"step": [0, 1], "channel1": [0.1, None], "channel2": [5, 6]}
