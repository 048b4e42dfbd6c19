import pytest

from tests.support.cluster import scripted_service
from tests.support.people import add_tenants


@pytest.fixture
def settings(idp):
    return idp.reset("https://shoal.example.org")


@pytest.fixture
def service(request, settings, database_url, tmp_path):
    if database_url.startswith("postgresql"):
        database_url = request.getfixturevalue("postgres_server").recycled_database()
    with scripted_service(tmp_path, database=database_url, **settings) as service:
        add_tenants(service, "vision")
        yield service
