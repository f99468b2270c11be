"""Labelling tools' exports, and tables of tallies."""

import json

import numpy as np
import pytest

import dimly
from dimly import DimlyError
from dimly.files import read_table, read_tallies, read_votes


@pytest.fixture
def export(tmp_path):
    def read(name, content, **keywords):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_votes(tmp_path / name, **keywords)

    return read


def cast(export):
    return sorted(map(tuple, export.votes.to_numpy()))


def annotation(who, value, **more):
    return {"id": 1, "completed_by": who, "result": [{"from_name": "topic", "value": value}], **more}


def test_label_studio_json(export):
    first = [
        annotation(3, {"taxonomy": [["pet", "cat"]]}),
        annotation({"id": 4, "email": "four@example.org"}, {"taxonomy": [["pet"]]}),
        annotation(5, {"taxonomy": [["pet", "dog"]]}, was_cancelled=True),
    ]
    tasks = [
        {"id": 10, "data": {"text": "it purrs", "id": "x"}, "annotations": first},
        {
            "id": 11,
            "data": {"text": "it barks"},
            "annotations": [annotation(3, {"taxonomy": [["pet", "dog"]]}, ground_truth=True)],
        },
        {"id": 12, "data": {"text": "it waits"}, "annotations": []},
    ]
    found = export("tasks.json", tasks)
    assert cast(found) == [("10", "3", "cat"), ("10", "four@example.org", "cat|dog")]
    assert found.gold == {"11": "dog"} and found.items.text("text").tolist() == ["it purrs", "it barks", "it waits"]
    assert dimly.WeakClassifier().fit(None, found.supervision()).posterior_[1].tolist() == [0, 1]


def test_label_studio_csv_mixes_plain_and_json_cells(export):
    content = "id,annotator,annotation_id,lead_time,text,topic\n1,1,1,2.5,hello,cat\n"
    content += '1,2,2,9,hello,"{""choices"": [""cat"", ""dog""]}"\n'
    found = export("tasks.csv", content)
    assert cast(found) == [("1", "1", "cat"), ("1", "2", "cat|dog")] and found.items.names == ["id", "text"]


def test_toloka_leaves_out_rejected_work_and_keeps_a_workers_last_answer(export):
    lines = [
        "INPUT:text OUTPUT:topic GOLDEN:topic ASSIGNMENT:task_id ASSIGNMENT:worker_id ASSIGNMENT:status",
        *("a cat  t1 w1 APPROVED", "a dog  t1 w1 APPROVED", "a cat  t1 w2 REJECTED", "     "),
        *("b  dog t2 w1 SKIPPED", "b  dog t2 w2 EXPIRED", "b cat dog t2 w3 SUBMITTED"),
    ]
    found = export("pool.tsv", "\n".join(line.replace(" ", "\t") for line in lines))
    assert cast(found) == [("t1", "w1", "dog"), ("t2", "w3", "cat")] and found.gold == {"t2": "dog"}
    assert found.items.names == ["task_id", "text"] and "left out as rejected: 1 answer(s)" in found.notes


TURK = "HITId,WorkerId,AssignmentStatus,WorkTimeInSeconds,Input.url,Answer.topic,Answer.comment\n"
TURK += "h,A,Approved,5,u,cat,\nh,B,Rejected,1,u,dog,hi\n"


def test_mechanical_turk_has_no_feature_but_its_inputs(export):
    with pytest.raises(DimlyError, match="--answer"):
        export("batch.csv", TURK)
    found = export("batch.csv", TURK, label="topic")
    assert cast(found) == [("h", "A", "cat")] and found.items.names == ["HITId", "url"]


def test_crowd_kit_keeps_ids_and_classes_as_text(export):
    assert cast(export("v.csv", "task,worker,label\n007,a,NA\n7,a,None\n")) == [("007", "a", "NA"), ("7", "a", "None")]


@pytest.mark.parametrize(("missing", "labels"), [(-1, "001"), (0, "-11"), ("", "-1001")])
def test_a_matrix_of_integers_must_say_what_abstains(export, missing, labels):
    with pytest.raises(DimlyError, match="--missing -1 or --missing 0"):
        export("L.csv", "0,-1\n1,0\n")
    assert "".join(sorted(export("L.csv", "0,-1\n1,0\n", missing=missing).votes["label"])) == labels


def test_a_tasks_own_id_joins_before_its_number(export):
    tasks = [{"id": 1, "data": {"id": "007"}, "annotations": [annotation(3, {"choices": ["cat"]})]}]
    assert cast(export("tasks.json", tasks, known_columns=["id"])) == [("007", "3", "cat")]


def test_mechanical_turks_radio_buttons(export):
    assert cast(export("b.csv", "HITId,WorkerId,Answer.cat.on,Answer.dog.on\nh,A,false,true\n")) == [("h", "A", "dog")]


def test_a_wide_file_takes_only_votes_as_annotators(export):
    assert cast(export("v.csv", ",p\n0,cat\n1,dog\n")) == [("0", "p", "cat"), ("1", "p", "dog")]
    assert cast(export("v.csv", "id,label\nx,cat\n")) == [("x", "label", "cat")]
    with pytest.raises(DimlyError, match="'notes' holds other values"):
        export("v.csv", "id,p,q,notes\nx,cat,cat,hard\ny,dog,dog,blurry\n")


@pytest.mark.parametrize("form", ["%d", "%.18e"])
def test_a_matrix_as_numpy_saves_it(tmp_path, form):
    np.savetxt(tmp_path / "L.txt", [[0, -1], [1, 1]], form)
    assert sorted(read_votes(tmp_path / "L.txt", missing=-1).votes["label"]) == ["0", "1", "1"]


def tallies(tmp_path, content, key):
    (tmp_path / "t.csv").write_text(content)
    return read_tallies(read_table(tmp_path / "t.csv"), key)


def test_long_returns_add_modes_and_count_totals_once(tmp_path):
    content = """county_fips,precinct,candidate,mode,votes
01001,1,A,EARLY,10
01001,1,A,ELECTION DAY,5.5
01001,1,B,EARLY,1
01001,1,B,TOTAL,7
01001,1,TOTAL,TOTAL,22.5
01001,TOTAL,A,TOTAL,15.5
01003,1,A,TOTAL,<5
"""
    found = tallies(tmp_path, content, ["county_fips", "precinct"])
    assert list(found.values.index) == ["01001 / 1", "01003 / 1"]
    np.testing.assert_array_equal(found.values, [[15.5, 7], [np.nan, np.nan]])
    np.testing.assert_array_equal(found.below, [[np.nan, np.nan], [4, np.nan]])


@pytest.mark.parametrize(
    "content", ["g,A,B,everyone\nx,1,2,3\ny,4,1,5\nz,0,9,9\n", "g,A,B,Total.Votes\nx,0.4,0.6,3\ny,0.5,0.5,5\nz,0,1,9\n"]
)
def test_a_total_column_is_no_class(tmp_path, content):
    found = tallies(tmp_path, content, ["g"])
    assert list(found.values) == ["A", "B"] and found.total.tolist() == [3, 5, 9]
