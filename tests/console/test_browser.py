"""The console as people use it, in Chromium."""

import re
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.visitor import PAGES
from tests.harness.programs import require
from tests.harness.server import ADMIN_KEY, COMMAND, clean_environment

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "\"'></pre></textarea></title><img src=x id=planted>{{ 7*7 }}杭州"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=str(require("chromium", "chromium")), args=OFFLINE)


@pytest.fixture
def sign_in(browser):
    """Gives a signed-in page. A script error, a blocked resource or a request to another host fails the test."""
    contexts, faults = [], []

    def signed_in(url, key, path=""):
        contexts.append(browser.new_context(base_url=url))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"/console{path}")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_label("Sign out").wait_for()
        page.wait_for_load_state()
        return page

    yield signed_in
    for context in contexts:
        context.close()
    assert faults == []


def press(page, name, notice=None):
    button = page.get_by_role("button", name=name, exact=True).first
    if notice is None:
        return button.click()
    with page.expect_navigation():
        button.click()
    return expect(page.locator(".notice")).to_contain_text(notice)


def test_register_a_tool_call_it_find_it_and_roll_it_back(sign_in, tenant, upstream):
    page = sign_in(tenant.url, ADMIN_KEY, f"?tenant={tenant.name}")
    page.get_by_role("link", name="Register a tool").click()
    page.get_by_label("Name", exact=True).fill("the weather")
    page.get_by_label("Description").fill("查询天气")
    page.get_by_label("Endpoint").fill(upstream.answer("/weather", {"sky": "晴"}))
    page.get_by_label("Parameters").fill("properties: {city: {type: string}}\nrequired: [city]")
    press(page, "Register")
    expect(page.get_by_role("alert")).to_contain_text("name: use 1 to 128 of")
    page.get_by_label("Name", exact=True).fill("weather")
    press(page, "Register", "Created")

    page.get_by_label("Arguments").fill('{"city": "杭州"}')
    press(page, "Preview the request")
    expect(page.locator("[data-focus]")).to_contain_text("/weather?city=")
    assert upstream.seen == []
    press(page, "Call")
    expect(page.locator("#result")).to_contain_text("晴")
    audit_id = page.locator("#result a").inner_text()
    assert tenant.record(audit_id)["arguments"] == {"city": "杭州"}

    page.keyboard.press("/")
    page.keyboard.insert_text(f"It broke, audit id {audit_id.upper()}.")
    page.keyboard.press("Enter")
    expect(page.locator(".call")).to_contain_text("杭州")
    page.get_by_role("link", name="v1", exact=True).click()
    editor = page.get_by_label("Definition")
    editor.fill(editor.input_value().replace("查询天气", "Changed"))
    press(page, "Save", "Saved")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".removed")).to_contain_text("查询天气")
    press(page, "Roll back to v1", "Rolled back")
    assert tenant.admin("GET", "/tools/weather")["description"] == "查询天气"
    press(page, "Disable", "Disabled")
    page.goto(f"/console/calls/{tenant.execute('weather', {'city': 'x'}).audit_id}")
    expect(page.locator(".problem")).to_contain_text("is disabled")


def test_replay_the_demo(sign_in):
    command, environment = [COMMAND, "demo", "--stay", "--port", "0"], clean_environment()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as demo:
        try:
            said = ""
            for line in demo.stdout:
                said += line
                if line.startswith("Trace "):
                    break
            url, key, trace = (re.search(rf"{lead}(\S+)", said)[1] for lead in ("_URL=", "ADMIN_KEY=", "Trace "))
            page = sign_in(url, key, f"/calls/{trace}")
            assert page.locator("a.lane b").all_inner_texts()[:2] == ["answer_question", "docs.search"]
            steps, caption, shown = (
                page.locator("[data-step]").count(),
                page.locator("output"),
                page.locator(".call:visible"),
            )
            page.keyboard.press("ArrowRight")
            expect(caption).to_have_text(f"Step 1 of {steps}: demo asks for answer_question")
            page.keyboard.press("ArrowRight")
            expect(shown.locator("[aria-current] .winner")).to_contain_text("research.docs.retrieval.v1")
            press(page, "Replay")
            expect(page.locator("a.lane.ahead", has_text="docs.search")).to_have_count(0)
            for _ in range(steps):
                page.keyboard.press("ArrowRight")
            expect(caption).to_have_text(f"Step {steps} of {steps}: answer_question answers demo")
            page.locator("a.lane", has_text="docs.search").click()
            expect(shown).to_contain_text("q1-report")
            page.get_by_role("link", name="Agents", exact=True).click()
            expect(page.get_by_text("online", exact=True)).to_have_count(4)
            page.get_by_role("link", name="Overview").click()
            expect(page.locator(".map .agent")).to_have_count(4)
        finally:
            demo.terminate()


def test_decide_what_needs_a_person(sign_in, tenant, upstream):
    def offer(summary):
        paths = {"/pets": {"get": {"operationId": "pets", "summary": summary, "responses": {}}}}
        document = {"openapi": "3.0.0", "info": {}, "servers": [{"url": upstream.url}], "paths": paths}
        return upstream.answer("/spec.json", document)

    page = sign_in(tenant.url, ADMIN_KEY, f"/new/sources?tenant={tenant.name}")
    page.get_by_label("Name", exact=True).fill("shop")
    page.get_by_label("Address").fill(offer("List the pets"))
    press(page, "Import", "Created")
    offer("List the animals")
    press(page, "Look again", "Looked")
    tenant.tool("refund", upstream.url, "POST", approval="required")
    tenant.tool("pay", upstream.url + "/drop", "POST")
    denied, approved = (tenant.execute("refund", {"order": number}).audit_id for number in (1, 2))
    unknown = tenant.execute("pay").audit_id

    page.get_by_role("link", name="Needs a person").click()
    expect(page.locator(".count")).to_have_text("4")
    page.get_by_label("Note for the record").first.fill("Checked")
    page.keyboard.press("Enter")
    press(page, "Approve", "Approved")
    press(page, "Deny", "Denied")
    press(page, "It took effect", "Resolved")
    expect(page.locator(".added")).to_contain_text("animals")
    press(page, "Accept", "Accepted")
    expect(page.locator(".count")).to_have_count(0)
    assert [tenant.read(one, 30).status for one in (approved, denied, unknown)] == [
        "succeeded",
        "cancelled",
        "succeeded",
    ]
    assert "animals" in tenant.admin("GET", "/tools/shop.pets")["description"]


def test_publish_and_subscribe(sign_in, tenant, upstream):
    buyer, name = tenant.server.tenant(), f"{tenant.name}.rates"
    tenant.tool("rates", upstream.answer("/private-path", {"rate": 7.1}), description="Exchange rates")
    owner = sign_in(tenant.url, tenant.admin_key(), "/tools/rates")
    press(owner, "Submit to the market", "Submitted")
    reviewer = sign_in(tenant.url, ADMIN_KEY, "/market")
    with reviewer.expect_navigation():
        reviewer.locator("article", has_text=tenant.name).get_by_role("button", name="Approve").click()
    subscriber = sign_in(tenant.url, buyer.admin_key(), "/market")
    with subscriber.expect_navigation():
        subscriber.locator("article", has_text=tenant.name).get_by_role("button", name="Subscribe").click()
    owner.reload()
    owner.get_by_label("Calls a day").fill("5")
    press(owner, "Grant", "Granted")

    subscriber.goto(f"/console/tools/{name}")
    press(subscriber, "Call")
    expect(subscriber.locator("#result")).to_contain_text("7.1")
    for path in ("", "/market", "/tools", f"/tools/{name}", "/changes", "/insights"):
        assert subscriber.goto(f"/console{path}").ok and "private-path" not in subscriber.content()
    press(owner, "Revoke", "Ended")
    assert buyer.execute(name).status == "rejected"
    press(owner, "Withdraw", "Withdrawn")


def test_keys_secrets_and_sessions(sign_in, tenant, upstream):
    session = tenant.session("张三")
    page = sign_in(tenant.url, tenant.admin_key(), "/apps/app")
    press(page, "Issue a key")
    key = page.locator("#key").inner_text()
    assert tenant.request("GET", "/v1/tools", key=key).status_code == 200
    page.reload()
    assert key not in page.content()
    page.goto("/console/sessions")
    press(page, "End", "Ended")
    assert tenant.request("GET", "/v1/tools", key=session["token"]).status_code == 401
    page.goto("/console/apps/app")
    for _ in range(2):
        press(page, "Revoke", "Revoked")
    assert tenant.request("GET", "/v1/tools", key=key).status_code == 401
    page.goto("/console/secrets")
    for label, text in {"Name": "crm", "Value": "never-shown-again", "May be sent to": upstream.url}.items():
        page.get_by_label(label).fill(text)
    press(page, "Store", "Saved")
    assert "never-shown-again" not in page.content()
    assert tenant.admin("GET", "/secrets/crm")["origins"] == [upstream.url]


def test_markup_stays_text_and_every_page_fits_a_phone(sign_in, tenant, upstream):
    parameters = {"properties": {MARKUP: {"type": "string", "description": MARKUP}}}
    tenant.tool("echo", upstream.answer("/echo", {MARKUP: MARKUP}), description=MARKUP, parameters=parameters)
    tenant.tool("held", upstream.url, "POST", approval="required")
    tenant.admin("POST", "/users", {"name": MARKUP, "roles": [MARKUP]})
    token = tenant.session(MARKUP)["token"]
    ids = [tenant.execute(tool, {MARKUP: MARKUP}, key=token).audit_id for tool in ("echo", "held", MARKUP)]
    page = sign_in(tenant.url, tenant.admin_key())
    page.set_viewport_size({"width": 375, "height": 700})
    showing = {
        "",
        "/calls",
        "/needs",
        "/tools",
        "/tools/echo",
        "/users",
        "/sessions",
        *(f"/calls/{one}" for one in ids),
    }
    for path in {*PAGES, *showing}:
        assert page.goto(f"/console{path}").ok, path
        assert page.locator("#planted").count() == 0, path
        assert path not in showing or MARKUP[2:] in page.locator("main").inner_text(), path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
