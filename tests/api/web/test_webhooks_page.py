"""The page of a tenant's webhooks, in a real browser."""

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from shoal.service.jobs import jobs
from tests.support.browser import sign_in
from tests.support.cluster import ADMIN, submit
from tests.support.processes import wait_until
from tests.support.served import served
from tests.support.webhooks import SECRET_PATH, Receiver, allow, deliveries, send

pytestmark = pytest.mark.slow

NAME = "<img src=x onerror=alert(1)>" + "w" * 150


def test_an_admin_adds_tests_and_removes_a_webhook_on_a_phone(service, page, complaints):
    with served(service) as url, Receiver() as receiver:
        page.set_viewport_size({"width": 390, "height": 800})
        sign_in(page, f"{url}/ui/tenants/default/webhooks", service.admin_token)
        expect(page.get_by_text("there are none yet")).to_be_visible()
        allow(service, receiver.host)
        page.reload()

        page.get_by_label("Name").fill("w" * 63)
        page.get_by_label("URL").fill("https://other.test/hook")
        page.get_by_label("succeeded").uncheck()
        page.get_by_role("button", name="Add", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("Webhooks may not go to other.test.")
        assert "422" in complaints.pop()
        page.get_by_label("URL").fill(receiver.url)
        page.get_by_role("button", name="Add", exact=True).click()
        secret = page.locator("#secret").inner_text()
        expect(page.get_by_role("list", name="Webhooks")).not_to_contain_text("succeeded")
        assert SECRET_PATH not in page.content()

        page.get_by_role("button", name="Send a test").click()
        wait_until(lambda: deliveries(service))
        send(service)
        assert Webhook(secret).verify(receiver.received[0].body, receiver.received[0].headers)
        receiver.status = 500
        jobs.cancel(service, ADMIN, submit(service, name=NAME))
        send(service)
        newest = page.get_by_role("list", name="Deliveries").get_by_role("listitem").first
        expect(newest).to_contain_text(NAME)
        expect(newest).to_contain_text("Last error: The receiver answered 500")
        assert secret not in page.content()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        page.get_by_role("button", name="Remove").first.click()
        page.get_by_role("button", name="Remove the webhook").click()
        expect(page.get_by_text("No webhooks yet")).to_be_visible()
        page.close()
