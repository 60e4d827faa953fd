import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness.programs import require


class WhoAmI(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        certificate = self.connection.getpeercert()
        name = (certificate["subject"][0][0][1] if certificate else "nobody").encode()
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s" % (len(name), name)
        )


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for name, more in (("ca", "-addext keyUsage=keyCertSign"), ("server", signed), ("client", signed)):
        options = f"req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        subprocess.run([require("openssl", "openssl"), *options.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def url(pki):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.pem")
    context.load_cert_chain(pki / "server.pem", pki / "server.key")
    context.verify_mode = ssl.CERT_OPTIONAL
    with ThreadingHTTPServer(("127.0.0.1", 0), WhoAmI) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_authority_and_a_client_certificate_serve_only_the_tools_that_name_them(tenant, pki, url):
    trusting = {"ca_file": str(pki / "ca.pem")}
    files = trusting | {"cert_file": str(pki / "client.pem"), "key_file": str(pki / "client.key")}
    tenant.admin("PUT", "/secrets/key", {"value": (pki / "client.key").read_text(), "origins": [url]})
    texts = {"ca": (pki / "ca.pem").read_text(), "cert": (pki / "client.pem").read_text(), "secret": "key"}
    for name, tls in {"files": files, "texts": texts, "trusting": trusting, "plain": None}.items():
        tenant.tool(name, url, executor={"tls": tls})
    tenant.tool("misnamed", url.replace("127.0.0.1", "localhost"), executor={"tls": trusting})
    assert [tenant.execute(name).output for name in ("files", "trusting", "texts")] == ["client", "nobody", "client"]
    for name in ("plain", "misnamed"):
        assert "is not trusted" in tenant.execute(name).message


def test_certificates_that_cannot_work_are_refused_when_defined(tenant, pki, url):
    for tls, cause in (
        ({"ca": "nonsense"}, "not a certificate"),
        ({"cert_file": str(pki / "client.pem")}, "needs"),
        ({"cert_file": str(pki / "client.pem"), "key_file": str(pki / "server.key")}, "belong together"),
        ({"ca": (pki / "client.key").read_text()}, "does not belong in a definition"),
    ):
        tool = {"executor": {"type": "http", "endpoint": url, "tls": tls}}
        assert cause in tenant.admin("PUT", "/tools/a", tool, expect=422)["error"]["message"]
