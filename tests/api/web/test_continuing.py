import html
import re

from shoal.service.jobs import jobs
from tests.support.cluster import ADMIN
from tests.support.continuing import end, failed_job
from tests.support.served import start_job


def filled_in(page):
    inputs = re.findall(r'<input[^>]* name="(\w+)"[^>]* value="([^"]*)"', page)
    areas = re.findall(r'<textarea[^>]* name="(\w+)"[^>]*>\n([^<]*)', page)
    return {name: html.unescape(text) for name, text in inputs + areas}


def test_the_form_changes_only_what_is_typed_and_keeps_it_after_a_fault(service, pages):
    params = {"epochs": 5, "lr": 1e-5, "tag": "1.10", "note": "<b>"}
    parent = failed_job(service, name="<i>", params=params, time_limit_s=86400.5, env={"A": "1"})
    address = f"/jobs/{parent}/continue"
    form = filled_in(pages.get(address).text)

    refused = pages.post(address, data=form | {"rest": "params.epochs 9"})
    assert refused.status_code == 422
    assert "FIELD=VALUE, such as" in refused.text
    assert filled_in(refused.text)["rest"] == "params.epochs 9"

    form |= {"rest": "params.epochs=9\r\n\r\nenv.B=02"}
    first, second = (pages.post(address, data=form).url.path for _ in range(2))
    assert first == second
    earlier, spec = (jobs.get(service, ADMIN, one).spec for one in (parent, first.rpartition("/")[2]))
    changes = {"params": params | {"epochs": 9}, "env": {"A": "1", "B": "02"}}
    assert spec.model_dump() == earlier.model_dump() | changes

    emptied = pages.post(address, data=form | dict.fromkeys(("name", "params", "time_limit_s", "rest"), ""))
    spec = jobs.get(service, ADMIN, emptied.url.path.rpartition("/")[2]).spec
    assert (spec.name, spec.params, spec.time_limit_s) == (None, {}, None)


def test_the_form_says_when_training_would_start_from_the_beginning(service, pages):
    parent, coordinator = start_job(service)
    coordinator.progress(50)
    end(service, parent)
    assert "trains from the beginning" in pages.get(f"/jobs/{parent}/continue").text
