"""Read the layout that Toloka and Mechanical Turk share: inputs have a prefix, and a task may lack an id."""

from dimly.arrays import Array
from dimly.files.exports.export import AnswerLines, ExportTraits
from dimly.files.exports.export_file import ExportFile


def task_lines(file: ExportFile, prefix: str, task: str, worker: str, status: str, answers: Array) -> AnswerLines:
    """Return a crowdsourcing export as `AnswerLines`, with the columns that start with `prefix` as the items' fields.

    `task`, `worker` and `status` name the tool's columns. Items are identified by the user's id columns, the inputs
    shared with the data table, the task's id, or else the content of their inputs.
    """
    table = file.table
    inputs = {name: name.removeprefix(prefix) for name in table.names if name.startswith(prefix)}
    key = [name if name in table.names else prefix + name for name in file.item]
    key = (
        key
        or [name for name, plain in inputs.items() if plain in file.known_columns]
        or ([task] if task in table.names else [])
    )
    traits = ExportTraits(is_keyed_by_content=not key)
    key = key or [name for name in inputs if not table.column(name).null_count] or list(inputs) or [task]
    plain = {name: name.removeprefix("ASSIGNMENT:") for name in key if name not in inputs}
    fields = {name: inputs.get(name) or plain[name] for name in key} | {
        name: name if short_name in plain.values() else short_name for name, short_name in inputs.items()
    }
    workers = table.keys([file.annotator or worker])
    return AnswerLines(
        table, key, fields, workers, answers, file.rejections(status), confidence=file.confidences, traits=traits
    )
