"""Interprets the words in a DICOM tag or a label table cell, in the common languages and spellings."""

import re
import unicodedata
from enum import StrEnum

_MAX_AGE_YEARS = 120
# Units per year, and the unit's names without accents. "J" is absent: it abbreviates both "Jahre" and "jours".
_AGE_UNIT_NAMES = {
    1: "Y YR YRS YO YEAR YEARS JAHR JAHRE JAHREN JAAR JAREN JR A AN ANS ANNEE ANNEES ANO ANOS ANNO ANNI AA 岁 歲 歳 才"
    " ЛЕТ ГОД ГОДА",
    12: "M MO MOS MON MTH MTHS MONTH MONTHS MONAT MONATE MONATEN MOIS MES MESES MESE MESI MAAND MAANDEN MND 月 个月"
    " ヶ月",
    52.18: "W WK WKS WEEK WEEKS WO WOCHE WOCHEN WEKEN S SEM SEMAINE SEMAINES SEMANA SEMANAS SETT SETTIMANA SETTIMANE"
    " 周 週",
    365.25: "D DAY DAYS T TG TAG TAGE TAGEN JOUR JOURS JRS DIA DIAS G GG GIORNO GIORNI DAG DAGEN 天 日",
    365.25 * 24: "H HR HRS HOUR HOURS STD STUNDE STUNDEN HEURE HEURES HORA HORAS ORA ORE UUR UREN",
    365.25 * 24 * 60: "MIN MINS MINUTE MINUTES MINUTEN MINUTO MINUTOS MINUTI",
}
_UNITS_PER_YEAR = {name: count for count, names in _AGE_UNIT_NAMES.items() for name in names.split()}
_AGE_FILLER = re.compile(r"\b(?:OLD|OF AGE|ALT|OUD|DE (?:EDAD|IDADE|VIDA|VIE)|DI VITA|AND|UND|ET|EN)\b|\(S\)")
_AGE_COMPONENT = r"(\d{1,5}(?:[.,]\d+)?)[ -]*([^\W\d_]*)[ .,-]*"
_AGE = re.compile(rf"(?:{_AGE_COMPONENT}(?:(?<!\d)|$)){{1,3}}")


class RadiographView(StrEnum):
    PA = "PA"
    AP = "AP"
    FRONTAL = "FRONTAL"  # PA or AP is not stated
    LATERAL = "LATERAL"
    OBLIQUE = "OBLIQUE"
    DECUBITUS = "DECUBITUS"  # lying on one side
    AXIAL = "AXIAL"  # the beam is angled, as in a lordotic view

    @property
    def is_frontal(self) -> bool:
        return self in (RadiographView.PA, RadiographView.AP, RadiographView.FRONTAL)


def compile_terms(words: str, stems: str = "") -> re.Pattern[str]:
    """Compile a pattern that matches any of `words` whole, or any of `stems` anywhere. "_" stands for a space."""
    choices = [rf"\b(?:{'|'.join(words.split())})\b", *stems.split()]
    return re.compile("|".join(choices).replace("_", " "))


def _fold_text(text: str) -> str:
    """Return `text` in upper case, without accents."""
    characters = [char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char)]
    return unicodedata.normalize("NFC", "".join(characters)).upper()


def normalise_text(text: str) -> str:
    """Return `text` in upper case without accents or punctuation, with "p.a." and "P/A" as PA."""
    spaced = re.sub(r"[\W_]+|(?<=\d)(?=[A-Z])|(?<=[A-Z])(?=\d)", " ", _fold_text(text))
    return re.sub(r"\b(?:(P) (A)|(A) (P))\b", r"\1\2\3\4", spaced).strip()


_PA = compile_terms("PA (?:CHEST|THORAX|CXR)PA PA(?:ERECT|CHEST)", "POSTERO_?ANT POSTERIOR_?(?:TO_)?ANT DORSO_?VENTR")
_AP = compile_terms(
    "AP (?:CHEST|THORAX|CXR)AP AP(?:SUPINE|ERECT|PORTABLE|CHEST|HORIZONTAL)",
    "ANTERO_?POST ANTERIOR_?(?:TO_)?POST VENTRO_?DORS",
)
# "Decubitus" alone means on the side in English, but only lying down in the Romance languages.
_SUPINE_DECUBITUS = r"DECUB\w*_(?:DORSAL\w*|SUPIN\w*) (?:DORSAL|SUPINE)_DECUB\w*"
# A bedside radiograph is AP unless it states another view.
_BEDSIDE = compile_terms(
    rf"{_SUPINE_DECUBITUS} SUPIN[EOA] PORT PORTABLE PORTATIL\w* MOBILE BEDSIDE BETT\w* LIEGEN\w* LIGGEND AU_LIT COUCHE"
    " LETTO LEITO ENCAMADO"
)
_FRONTAL = compile_terms("FRONTALE? FACE FRENTE", "正面 正位")
_LATERAL = compile_terms(
    r"LAT [LR]L [LR]LAT (?:LEFT|RIGHT|CHEST|XTABLE)?LATERA+L\w* LATERO_?LAT\w* SWIMMERS? PERFIL PROFILE? PROFILO"
    r" SEITL\w* SEITE SEITAUFNAHME DWARS ZIJ\w* BOCZN\w* X_?TABLE CROSS_?TABLE",
    "側面 侧位 БОКОВ",
)
# These modify a PA or AP view. A lateral named beside PA or AP is a second image instead.
_MODIFIED_VIEWS = {
    RadiographView.DECUBITUS: compile_terms(r"[LR]LD DECUB\w* DEKUB\w*", "SEITENLAGE"),
    RadiographView.OBLIQUE: compile_terms(r"[LR]LO [LR][AP]O OA[DGI] OBL\w* SCHRAE?G\w*", "斜位"),
    RadiographView.AXIAL: compile_terms(r"LORDO\w* AXIAL APICAL TANGENTIAL"),
}
_CONJUNCTION = re.compile(r"[&+]|(?<!\b[PA])/|\b(?:AND|WITH|OR|UND|ET|EN|Y|E)\b(?! DECUB\w* LAT)", re.IGNORECASE)


def parse_view(text: str) -> RadiographView | None:
    """Return the view that `text` names, or None.

    "PA and lateral" describes a study and not one image, so it gives FRONTAL: it neither excludes a frontal view nor
    confirms PA.
    """
    if normalise_text(text) in ("L", "R"):
        return RadiographView.LATERAL
    views = set().union(*map(_match_views, map(normalise_text, _CONJUNCTION.split(text))))
    if views == {RadiographView.PA} or views == {RadiographView.PA, RadiographView.FRONTAL}:
        return RadiographView.PA
    if RadiographView.AP in views and RadiographView.PA not in views:
        return RadiographView.AP
    if any(view.is_frontal for view in views):
        return RadiographView.FRONTAL
    return next((view for view in RadiographView if view in views), None)


def _match_views(words: str) -> set[RadiographView]:
    """Return every view that the normalised `words` name."""
    without_supine = re.sub("|".join(_SUPINE_DECUBITUS.split()).replace("_", " "), "", words)
    if modified_views := {view for view, pattern in _MODIFIED_VIEWS.items() if pattern.search(without_supine)}:
        return modified_views
    patterns = {
        RadiographView.PA: _PA,
        RadiographView.AP: _AP,
        RadiographView.FRONTAL: _FRONTAL,
        RadiographView.LATERAL: _LATERAL,
    }
    views = {view for view, pattern in patterns.items() if pattern.search(words)}
    return views | {RadiographView.AP} if views <= {RadiographView.FRONTAL} and _BEDSIDE.search(words) else views


# Sites write the chest in many ways, so the other body parts are listed. The pixels are checked in either case.
_CHEST = compile_terms("CXR TX POUMONS? PECHO", "CHEST THORA TORA LUNG PULMO")
_SPINE = compile_terms("[BHL]WS [CTL]WK", "SPINE SPINAL VERTEBR RACHI COLUMNA COLUNA COLONN WIRBEL WERVEL LUMBA")
_CHEST_AS_ADJECTIVE = re.compile(r"\w*TH?ORAC(?:I|O)\w*|THORAKAL\w*")
_OTHER_PARTS = compile_terms(
    "(?:UP|UPPER|FORE)?ARMS? (?:LOWER)?LEGS? HANDS? HIPS? TOES? HEAD JAW KUB NECK FOOT FEET LIMB THIGH THUMB SACRUM"
    " STERNUM ORBITS? SINUS(?:ES)? FACIAL NASAL TMJ KNIE FUSS BECKEN HUE?FTE SCHULTER SCHAE?DEL GENOU MAIN PIED BASSIN"
    " HANCHE EPAULE CRANE RODILLA MANO PIE CADERA HOMBRO CRANEO",
    "ABDOM ADDOM ANKLE BREAST CALCANE CLAVIC COCCYX ELBOW EXTREM FEMUR FIBULA FINGER HUMERUS KNEE MANDIB MAXILL PATELLA"
    " PELVI SCAPULA SHOULDER SKULL TIBIA WRIST",
)


def matches_chest(text: str) -> bool:
    """Return whether `text` names the chest. The thoracic spine does not count."""
    words = normalise_text(text)
    return bool(_CHEST.search(_CHEST_AS_ADJECTIVE.sub("", words) if _SPINE.search(words) else words))


def matches_other_body_part(text: str) -> bool:
    """Return whether `text` names a body part without also naming the chest."""
    words = normalise_text(text)
    return bool(_SPINE.search(words) or _OTHER_PARTS.search(words)) and not matches_chest(text)


_HUMAN = compile_terms(
    "UNKNOWN UNSPECIFIED NONE NA N_A ANONYM\\w* REMOVED MENSCH MENS UMANO", r"\bHUMA[NI] \bHOMO\b SAPIENS"
)


def matches_animal(species: str) -> bool:
    """Return whether `species` is neither empty, human nor a placeholder."""
    words = normalise_text(species)
    return bool(words) and (not _HUMAN.search(words) or bool(re.search(r"\bNON ?HUMAN", words)))


_PROCESSED = compile_terms(
    r"BONES?(?!_(?:MARROW|SURVEY|MET)) SOFT(?!_COPY) BSI OSSO OSEO HUESO TISSUS?_MOUS? TEJIDOS?_BLANDOS? PARTIES_MOLLES"
    r" LOW_(?:ENERGY|KV\w*) TOMO",
    "SOFT_?TISSUE BONE_?(?:SUP|REMOV|ONLY) SUPP?RESS?[IE] SUBTRA[CK]T SOUSTRACT SUSTRAC CLEAR_?READ SOFT_?VIEW KNOCHEN"
    " WEICHTEIL TOMOSYN",
)
_NOT_PROCESSED = re.compile(
    r"\b(?:WITHOUT|W O|NO|NON|NOT|OHNE|SANS|SIN) .*|\b(?:UN|(?:GRID|LINE|NOISE|SCATTER|MOIRE) ?)(?:SUBTRACT|SUPPRESS)"
)


def matches_processed_series(text: str) -> bool:
    """Return whether `text` names a dual-energy, bone-suppressed, subtracted or tomosynthesis image."""
    return bool(_PROCESSED.search(_NOT_PROCESSED.sub("", normalise_text(text))))


_HEART = compile_terms(
    r"HEART TTE TEE ETT CARDIAC[OA]? CARDIAQUE CARDIO CARDIOLOGY EPICARDIAL HERZ\w* HART COEUR CŒUR CORAZON CUORE"
    r" CORACAO PLAX PSAX PARASTERNAL (?:AORTIC|MITRAL)_VALVE (?:LEFT|RIGHT)_VENTRICLE",
    "E[CK]H?O_?[CK]ARDIO 心エコー 心脏",
)
# In much of Europe "echo" means any sonogram, so the word counts only among these words.
_ECHO = re.compile(
    r"(?:\b(?:ECHO|ADULT|STRESS|EXERCISE|DOBUTAMINE|REST|TRANSTHORACIC|TRANSO?ESOPHAGEAL|COMPLETE|LIMITED|FULL|ROUTINE"
    r"|FOLLOW|UP|STUDY|EXAM|US|WITH|WITHOUT|W|WO|O|AND|CONTRAST|DOPPLER|COLOU?R|[23]|D)\b ?)+"
)
_OTHER_ORGANS = compile_terms(
    r"F[OE]{1,2}T(?:AL\w*|US) OB OBS GYN\w* LIVER LEBER LEVER FOIE HIGADO FEGATO RENAL VASCULAR VENOUS VEINS? IVC FAST"
    r" EFAST LUNGS? INTRACARDIAC INTRAVASCULAR",
    "FŒT OBSTET PRENATAL PREGNAN GESTAT TRIMEST HEPAT KIDNEY BLADDER SPLEEN THYR CAROTI UTER PROSTAT PLEURA 胎",
)


_FETUS = compile_terms(r"F[OE]{1,2}T(?:AL\w*|US)", "FŒT PRENATAL 胎")
_CHILD = compile_terms(
    r"PEDS? PAEDS? CHILD(?!_PUGH) CHILDREN INFANTS? NEWBORN NEO NICU PICU ENFANTS?",
    "P(?:A?E|A)DIATR NEONAT KINDER 小児",
)


def matches_fetus(*texts: str) -> bool:
    """Return whether any of `texts` names a fetus."""
    return any(_FETUS.search(normalise_text(text)) for text in texts)


def matches_child(*texts: str) -> bool:
    """Return whether any of `texts` names a paediatric or neonatal exam."""
    return any(_CHILD.search(normalise_text(text)) for text in texts)


def matches_other_organ(*texts: str) -> bool:
    """Return whether any of `texts` names a fetus, or a subject of sonography other than the heart."""
    return any(
        pattern.search(words)
        for words in map(normalise_text, texts)
        for pattern in (_OTHER_ORGANS, _OTHER_PARTS, _SPINE)
    )


def matches_heart(*texts: str) -> bool:
    """Return whether any of `texts` names the heart or echocardiography, and none a fetus or another organ."""
    if matches_other_organ(*texts):
        return False
    normalised = map(normalise_text, texts)
    return any(_HEART.search(words) or ("ECHO" in words and _ECHO.fullmatch(words)) for words in normalised)


def parse_age_years(text: str) -> float | None:
    """Parse an age such as "062Y", "20 jours", "1 year 6 months" or "6,5", and return it in years.

    Returns None for a placeholder (0 years, 999 in any unit, over 120 years) and for an unknown or ambiguous unit.
    """
    components = _split_age(text)
    if not components or has_unknown_age_unit(text):
        return None
    years = sum(count / _UNITS_PER_YEAR[unit] for count, unit in components)
    is_zero_years = years == 0 and _UNITS_PER_YEAR[components[-1][1]] == 1
    return None if years > _MAX_AGE_YEARS or is_zero_years else years


def has_unknown_age_unit(text: str) -> bool:
    """Return whether `text` is a number with an unknown or ambiguous unit, such as "20 J" (years or days)."""
    return any(unit not in _UNITS_PER_YEAR for _, unit in _split_age(text))


def _split_age(text: str) -> list[tuple[float, str]]:
    """Return the (count, unit) pairs of an age, or an empty list if `text` is not an age or is the placeholder 999."""
    folded = re.sub(r"\bY[./]O\b|(?<=\d)Y[./]O\b", "Y", _fold_text(text))
    folded = _AGE_FILLER.sub("", folded).strip()
    folded = re.sub(r" [YE] (?=\d+ *[^\W\d])(?<=[^\W\d] . )", " ", folded)  # "and" in Spanish, Portuguese and Italian
    if not _AGE.fullmatch(folded):
        return []
    pairs = re.findall(_AGE_COMPONENT, folded)
    if pairs[0][0] == "999" or (len(pairs) > 1 and not all(unit for _, unit in pairs)):
        return []
    return [(float(count.replace(",", ".")), unit or "Y") for count, unit in pairs]
