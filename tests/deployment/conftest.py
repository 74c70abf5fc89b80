import pytest

from tests.browsers import open_page


@pytest.fixture
def page(browser, server):
    with open_page(browser, str(server.base_url)) as page:
        yield page
