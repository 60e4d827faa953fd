import secrets
from urllib.parse import parse_qsl

import pytest
from aiohttp import web

from tests.harness.server import UPSTREAM_KEY

FORM = '<form><input type="hidden" name="csrf" value="a&amp;b"><input type="password" name="pw"></form>'


@pytest.fixture
def site(upstream):
    """As web frameworks do, it answers a wrong password with the form, and a stranger with a redirect."""
    upstream.sessions, upstream.acted = set(), []

    async def login(request):
        response = web.Response(text=FORM, content_type="text/html")
        response.set_cookie("visit", "1")
        form = dict(parse_qsl(await request.text()))
        if form == {"csrf": "a&b", "username": "robot", "pw": UPSTREAM_KEY} and "visit" in request.cookies:
            response = web.Response(status=302, headers={"Location": "/page"})
            upstream.sessions.add(session := secrets.token_hex(16))
            response.set_cookie("sid", session)
        return response

    async def page(request):
        if request.cookies.get("sid") not in upstream.sessions:
            raise web.HTTPFound("/login?next=/page")
        upstream.acted.append(request.method)
        return web.json_response(dict(request.cookies))

    upstream.handlers = {"/login": login, "/page": page}
    url = f"{upstream.url}/login"
    upstream.auth = {"type": "login", "login_url": url, "form_url": url, "password_field": "pw"}
    upstream.auth |= {"username": "robot", "keyEnv": "UPSTREAM_KEY"}
    return upstream


def test_a_form_login_gives_its_cookies_to_its_own_tools_only(tenant, site):
    tenant.tool("page", f"{site.url}/page", executor={"auth": site.auth})
    tenant.tool("plain", f"{site.url}/echo")
    assert [tenant.execute("page").output for _ in range(2)] == [{"visit": "1", "sid": "***"}] * 2
    assert len(site.sessions) == 1
    assert "cookie" not in tenant.execute("plain").output["headers"]


def test_a_login_page_is_never_taken_for_an_answer_and_no_write_is_repeated(tenant, site):
    for method in ("GET", "POST"):
        tenant.tool(method, f"{site.url}/page", method, {"auth": site.auth})
    tenant.execute("GET")
    site.sessions.clear()
    assert tenant.execute("GET").meta["attempts"] == 2
    site.sessions.clear()
    assert (tenant.execute("POST").outcome, site.acted) == ((502, "failed", "upstream_error"), ["GET", "GET"])
    assert tenant.execute("POST").status == "succeeded"


def test_a_wrong_password_is_reported(tenant, site):
    tenant.tool("page", f"{site.url}/page", executor={"auth": site.auth | {"username": "nobody"}})
    assert "the login was not accepted" in tenant.execute("page").message


def test_a_json_login_may_answer_with_a_token(tenant, upstream):
    url = upstream.answer("/session", {"data": {"token": "a-session-token"}})
    auth = {"type": "login", "login_url": url, "username": "robot", "keyEnv": "UPSTREAM_KEY", "body": "json"}
    tenant.tool("a", f"{upstream.url}/a", executor={"auth": auth | {"token_field": "data.token", "header": "X-Auth"}})
    assert tenant.execute("a").output["headers"]["x-auth"] == "***"
    assert upstream.seen[0].json == {"username": "robot", "password": UPSTREAM_KEY}
    assert upstream.seen[1].headers["x-auth"] == "a-session-token"


@pytest.mark.parametrize(
    ("auth", "cause"),
    [
        ({"type": "oauth2", "client_id": "a"}, "needs `token_url`"),
        ({"type": "bearer", "scopes": ["a"]}, "`scopes` is for client_credentials and authorization_code"),
        ({"type": "login", "login_url": "http://localhost:1/login", "username": "a"}, "are not sent to"),
    ],
)
def test_a_login_that_cannot_work_is_refused_when_defined(tenant, upstream, auth, cause):
    executor = {"type": "http", "endpoint": upstream.url, "auth": auth | {"keyEnv": "UPSTREAM_KEY"}}
    assert cause in tenant.admin("PUT", "/tools/a", {"executor": executor}, expect=422)["error"]["message"]
