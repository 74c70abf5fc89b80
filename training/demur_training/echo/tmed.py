"""Converts TMED-2's label tables to Demur's manifest columns."""

from demur.labels.vocabulary import normalise_name
from demur_training.datasets.splits import TEST, TRAIN, VALIDATION, read_declared_splits
from demur_training.datasets.tables import LabelTable

KEY = "query_key"
TABLES = ("DEV479/TMED2_fold0_labeledpart.csv", "TMED2_fold0_labeledpart.csv")
_NOT_PROVIDED = "not_provided"
_NOT_USED = "not_used"


def convert_to_manifest(table: LabelTable) -> LabelTable:
    """Return `table` as a manifest that uses the diagnosis split.

    Training stills that have only a view label are included without a grade, unless their patient is held out.
    """
    key_parts = table.get_text(KEY).str.extract(r"^(?P<patient>\d+)s(?P<study>\d+)_")
    table.reject_rows(KEY, key_parts["patient"].isna(), "is not named {patient}s{study}_{n}.png")
    labels, views = (table.get_text(column) for column in ("diagnosis_label", "view_label"))
    has_view = views.map(normalise_name) != _NOT_PROVIDED
    in_use = table.get_text("diagnosis_classifier_split").map(normalise_name) != _NOT_USED
    diagnosed = in_use & (labels.map(normalise_name) != _NOT_PROVIDED)
    splits = read_declared_splits(table.select_rows(diagnosed), "diagnosis_classifier_split").reindex(
        key_parts.index, fill_value=TRAIN
    )
    held_out = key_parts["patient"].isin(key_parts.loc[splits != TRAIN, "patient"])
    view_splits = table.get_choices(
        "view_classifier_split", {name: name for name in (TRAIN, VALIDATION, TEST, _NOT_USED)}
    )
    is_view_example = has_view & (view_splits == TRAIN) & ~held_out
    directories = table.get_text("sourcefolder")
    # The image directories are siblings of the table's directory, unless the table was moved up beside them.
    root = "" if (table.path.parent / directories.iloc[0]).is_dir() else "../"
    cells = table.cells.assign(
        file=root + directories + "/" + table.get_text(KEY),
        patient_id=key_parts["patient"],
        study_id=key_parts["study"],
        view=views,
        label=labels.where(diagnosed, ""),
        split=splits,
    )
    return LabelTable(table.path, cells[diagnosed | is_view_example])
