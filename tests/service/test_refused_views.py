"""A refused view makes its study incomplete if it is a frontal projection."""

import pytest

from tests.deployment.studies import make_study_radiograph, make_study_tags


@pytest.mark.parametrize(
    ("view_tags", "expected"),
    [
        ({"ViewPosition": "LLD"}, (False, "abstain")),
        ({"ViewPosition": "AP", "SeriesDescription": "Right decubitus"}, (False, "abstain")),
        ({"SeriesDescription": "AP lordotic"}, (False, "abstain")),
        ({"ViewPosition": "RAO"}, (True, "negative")),
    ],
)
def test_decubitus_or_lordotic_view_is_unread_and_oblique_is_irrelevant(predictor, view_tags, expected):
    tags = make_study_tags()
    images = [make_study_radiograph(tags), make_study_radiograph(tags | view_tags)]
    (result,) = predictor.predict(*images, group="study").results
    assert (result.complete, result.findings["edema"].decision) == expected
