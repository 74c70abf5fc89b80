"""The words that label a finding, and the headings that name one. Sheets, tables and the API all parse them here."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from demur.schemas.results import ECHO_FINDING, TRIAGE

UNCERTAIN = -1
Label = int | str  # 1, 0, UNCERTAIN or the name of a grade
FindingGrades = Mapping[str, Sequence[str]]  # each finding's grades, from normal to worst; empty for a binary finding

NO_VALUE = ("", "na", "n/a", "n.a.", "nan", "null")
_HEADING_HINT = re.compile(r"_(y_n|yes_no|j_n|ja_nein|oui_non|1_0|0_1|present)$")
# Words with separators between them. Any other punctuation may qualify a grade, as in ">mild" or "severe*".
_UNQUALIFIED_WORDS = re.compile(r"[^\W_]+([ _/\u2010-\u2015-]+[^\W_]+)*\.?")
_HEADING_SYNONYMS = {
    "cardiomegaly": ("enlarged_heart", "cardiac_enlargement"),
    "edema": ("oedema", "pulmonary_edema", "pulmonary_oedema", "lung_edema"),
    "pleural_effusion": ("effusion", "effusions", "pleural_effusions", "pleural_fluid"),
    "lung_opacity": ("opacity", "airspace_opacity", "pulmonary_opacity"),
    "pneumothorax": ("ptx",),
    "nodule": ("nodules", "lung_nodule", "pulmonary_nodule"),
    "mass": ("lung_mass", "pulmonary_mass"),
    TRIAGE: ("abnormal", "any_abnormality", "normal_abnormal", "normal_or_abnormal"),
    ECHO_FINDING: ("as", "as_grade", "as_severity", "aortic_stenosis_grade", "stenosis", "grade", "severity", "label"),
}
# Yes and no, and Excel's TRUE and FALSE, in English, German, French, Spanish, Italian, Portuguese, Dutch and Swedish.
_YES_WORDS = (
    *("1", "yes", "y", "true", "✓", "✔", "☑", "ja", "j", "wahr", "oui", "vrai", "si", "sí", "verdadero"),
    *("sì", "vero", "sim", "verdadeiro", "waar", "sant"),
)
_NO_WORDS = (
    *("0", "no", "n", "false", "nein", "falsch", "non", "faux", "falso"),
    *("não", "nao", "nee", "onwaar", "nej", "falskt"),
)
# A lone dash or cross is ambiguous: either can mean present, absent or not assessed.
_BINARY_WORDS = {
    **dict.fromkeys((*_YES_WORDS, "present", "positive", "pos", "+", "+ve", "abnormal", "positiv", "positif"), 1),
    **dict.fromkeys(("présent", "vorhanden", "anormal", "auffällig", "pathologisch"), 1),
    **dict.fromkeys((*_NO_WORDS, "absent", "negative", "neg", "-ve", "normal", "negativ", "négatif"), 0),
    **dict.fromkeys(("none", "nil", "nad", "not present", "not seen", "unauffällig"), 0),
    **dict.fromkeys(("-1", "?", "uncertain", "unsure", "equivocal", "indeterminate", "possible"), UNCERTAIN),
    **dict.fromkeys(("unclear", "fraglich", "unklar", "douteux", "incertain"), UNCERTAIN),
}
# A side, a zone or a size implies that the finding is present. Any other word may negate it, as in "resolved".
_QUALIFIER_WORDS = {
    *("left", "right", "bilateral", "bilat", "both", "l", "r", "lt", "rt"),
    *("links", "rechts", "beidseits", "beidseitig", "bds", "gauche", "droit", "droite", "bilatéral"),
    *("upper", "middle", "mid", "lower", "apical", "basal", "bibasal"),
    *("small", "large", "tiny", "trace", "minimal", "mild", "moderate", "severe"),
}
_FILLER_WORDS = frozenset(("and", "side", "sides", "sided", "zone", "lobe", "und", "et", "à"))
# Words with separators between them. It excludes a leading or trailing sign, since "left -" may mean absent.
_QUALIFIED_LABEL = re.compile(r"\w+([ ,;:/&+<>(\u2010-\u2015-]+\w+\)?)*\.?")
_NOT_ASSESSED = (*NO_VALUE, "not assessed", "not read", "not provided")
# The model grades that a clinical word can map to, in order of preference. Pseudo-D merges moderate and severe.
_CLINICAL_GRADES = {
    **dict.fromkeys(("none", "normal", "no", "no_as"), ("normal", "none")),
    **dict.fromkeys(("mild", "mild_as"), ("mild", "early", "mild_or_moderate")),
    **dict.fromkeys(
        ("mild_to_moderate", "mild_moderate", "mildtomod_as"), ("mild_to_moderate", "early", "mild_or_moderate")
    ),
    **dict.fromkeys(("moderate", "moderate_as"), ("moderate", "significant", "mild_or_moderate")),
    **dict.fromkeys(("severe", "severe_as"), ("severe", "significant")),
    **dict.fromkeys(("moderate_to_severe", "moderate_severe"), ("significant",)),
}


class BlankPolicy(StrEnum):
    """What an empty label cell means."""

    NEGATIVE = "negative"
    UNCERTAIN = "uncertain"
    IGNORE = "ignore"


def normalise_name(name: str) -> str:
    """Return `name` in lower snake case, so that `Pleural Effusion` equals `pleural-effusion`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def normalise_heading(heading: str) -> str:
    """Return the canonical name of `heading`, without a suffix such as `(Y/N)`."""
    return _HEADING_HINT.sub("", normalise_name(heading))


def match_finding(heading: str, findings: Iterable[str]) -> str | None:
    """Return the finding that `heading` names, or None. A finding's name takes precedence over a synonym.

    The exception is `abnormal`: it names triage, although a network may have an output of that name.
    """
    name = normalise_heading(heading)
    findings_by_key = {normalise_name(finding).replace("_", ""): finding for finding in findings}
    synonymous = [finding for finding, synonyms in _HEADING_SYNONYMS.items() if name in synonyms]
    candidates = [TRIAGE, name] if TRIAGE in synonymous else [name, *synonymous]
    keys = (candidate.replace("_", "") for candidate in candidates)
    return next((findings_by_key[key] for key in keys if key in findings_by_key), None)


def parse_label(text: str, grades: Sequence[str] = ()) -> Label | None:
    """Parse a cell as one of `grades`, or as 1 or 0 if there are no grades. A side or a size, such as `left`, is 1.

    Returns None if the finding was not assessed, and `UNCERTAIN` for a word such as `equivocal` or a label with a
    question mark. Raises `ValueError` with the rule that `text` breaks.
    """
    word = _normalise_cell(text)
    if (label := _find_label(word, grades)) is not None:
        return label
    if word in _NOT_ASSESSED:
        return None
    if "?" in word:
        queried = _normalise_cell(re.sub(r"\(\?+\)|\?", " ", word))
        if not queried or _find_label(queried, grades) is not None:
            return UNCERTAIN
    raise ValueError(f"is not one of {', '.join(grades)}" if grades else "is not 1, 0 or -1, nor yes, no, ? or n/a")


def parse_cell(text: str, grades: Sequence[str], blank: BlankPolicy | None) -> Label | None:
    """Parse a cell as `parse_label` does, but apply `blank` to an empty binary cell. An empty grade is not assessed."""
    if text or grades:
        return parse_label(text, grades)
    if blank is None:
        raise ValueError("is empty; fill it in, or say what that means with --blank negative|uncertain|ignore")
    return {BlankPolicy.NEGATIVE: 0, BlankPolicy.UNCERTAIN: UNCERTAIN}.get(blank)


def parse_normal_cell(text: str, blank: BlankPolicy | None) -> Label | None:
    """Parse a cell under the heading `Normal` as a triage label: yes gives 0, and no gives 1."""
    word = _normalise_cell(text)
    label = parse_cell(text, (), blank)
    if label not in (0, 1) or word in ("normal", "nad", "abnormal"):
        return label
    if word and word not in (*_YES_WORDS, *_NO_WORDS):
        raise ValueError("is ambiguous under this heading; write yes, no, normal or abnormal")
    return int(label == 0)


def is_qualifier(text: str) -> bool:
    """Return whether `text` is only a side, zone or size. It is a label only in a column known to be a finding's."""
    words = set(re.findall(r"\w+", _normalise_cell(text))) - _FILLER_WORDS
    return bool(words) and words <= _QUALIFIER_WORDS


def _normalise_cell(text: str) -> str:
    """Fold case, spacing and minus signs, and drop the decimals of a one-digit integer such as `1.0`."""
    word = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-").split())
    return re.sub(r"^\+?(-?\d)([.,]0*)?(e[+-]?0+)?$", r"\1", word)


def _find_label(word: str, grades: Sequence[str]) -> Label | None:
    """Return the label that the normalised `word` states, or None if it is not in the vocabulary."""
    label = _BINARY_WORDS.get(word)
    if not grades:
        return _find_qualified_label(word) if label is None else label
    for grade in grades:
        if word == _normalise_cell(grade):
            return grade
    if _UNQUALIFIED_WORDS.fullmatch(word) and (match := _match_grade(normalise_name(word), grades)):
        return match
    return UNCERTAIN if label == UNCERTAIN else None


def _find_qualified_label(text: str) -> Label | None:
    """Return 1 for `right` or `yes (left)`, and `UNCERTAIN` for `possible, left`. `no (left)` gives None."""
    words = set(re.findall(r"\w+", text)) - _FILLER_WORDS
    if not (_QUALIFIED_LABEL.fullmatch(text) and words & _QUALIFIER_WORDS):
        return None
    labels = {_BINARY_WORDS.get(word) for word in words - _QUALIFIER_WORDS}
    if not labels <= {1, UNCERTAIN}:
        return None
    return UNCERTAIN if UNCERTAIN in labels else 1


def _match_grade(name: str, grades: Sequence[str]) -> str | None:
    """Return the grade that has the canonical `name`, or that the clinical word `name` maps to."""
    # Without its sign, a class such as "-1" or "2+" would match another value.
    grades_by_name = {normalise_name(grade): grade for grade in grades if not re.search(r"^[-+<>]|[-+?]$", grade)}
    candidates = (name, *_CLINICAL_GRADES.get(name, ()))
    return next((grades_by_name[candidate] for candidate in candidates if candidate in grades_by_name), None)
