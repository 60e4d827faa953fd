"""Someone signed in to the console, without a browser."""

import re

import httpx2

from tests.harness.server import ADMIN_KEY

PAGES = [
    *(
        "",
        "/calls",
        "/needs",
        "/insights",
        "/tools",
        "/sources",
        "/agents",
        "/abilities",
        "/models",
        "/market",
        "/changes",
    ),
    *("/apps", "/users", "/sessions", "/secrets", "/tenants", "/admins", "/new/tools", "/new/sources", "/new/apps"),
]


def token_in(response):
    return re.search(r'name="csrf" value="([^"]+)"', response.text)[1]


class Visitor:
    def __init__(self, url, key=ADMIN_KEY):
        self.http = httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=90)
        if key is not None:
            assert self.sign_in(key).status_code == 303

    def sign_in(self, key, **fields):
        return self.http.post("/console/sign-in", data={"csrf": token_in(self.get("/sign-in")), "key": key, **fields})

    def get(self, path, expect=200, **params):
        response = self.http.get(f"/console{path}", params=params or None)
        assert response.status_code == expect, (path, response.text)
        return response

    def post(self, path, expect=303, **fields):
        response = self.http.post(f"/console{path}", data={"csrf": token_in(self.get("/tenants")), **fields})
        assert response.status_code == expect, (path, response.text[-1500:])
        return response
