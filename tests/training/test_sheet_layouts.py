"""`evaluate` gives one report for a clean sheet and for a workbook with a worksheet per month and a row per reader."""

from tests.samples import make_workbook
from tests.servers import run_demur_train
from tests.training import site


def test_monthly_worksheets_with_votes_give_the_report_of_a_clean_sheet(site_model, tmp_path):
    _, bundle = site_model
    table = site.write_export(tmp_path / "export", range(8))
    table[["accession", *site.HEADINGS]].to_csv(tmp_path / "clean.csv", index=False)
    votes = {1: ("Nein", "Left", "Ja"), 0: ("Yes", "FALSCH", "Non"), -1: ("Yes", "No", "n/a")}
    rows = [
        [row.accession, f"R{reader}", *(votes[row[finding]][reader] for finding in site.HEADINGS)]
        for _, row in table.iterrows()
        for reader in range(3)
    ]
    header = ["Accession", "Reader", *site.HEADINGS.values()]
    workbook = make_workbook([header, *rows[:12]], [header, *rows[12:], ["999", "R0", 1, 1]], [["Notes"]])
    (tmp_path / "monthly.xlsx").write_bytes(workbook)
    for sheet in (tmp_path / "clean.csv", tmp_path / "monthly.xlsx"):
        run_demur_train("evaluate", bundle, sheet, "--images", tmp_path / "export", "--out", sheet.with_suffix(""))
    assert site.read_report_metrics(tmp_path / "monthly") == site.read_report_metrics(tmp_path / "clean")
    assert "row 14 of worksheet 'Sheet2': 999" in (tmp_path / "monthly/unmatched.csv").read_text()
    assert "have no header: Sheet3" in (tmp_path / "monthly/report.html").read_text()
