import hashlib
import ssl
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from urllib.error import URLError

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import try_to_load_from_cache

import backbones
from harness import datasets
from helpers import files, zipped
from plumbing.download import DownloadError, download
from plumbing.files import unpack
from plumbing.hub import HubFile

BODY = bytes(range(256)) * 10
FILE = HubFile("org/name", "c" * 40, "w.bin", len(BODY), hashlib.sha256(BODY).hexdigest())
PATH = f"/org/name/resolve/{FILE.commit}/w.bin"


def pin(body):
    return len(body), f"md5:{hashlib.md5(body).hexdigest()}"


def status(code, **headers):
    return lambda handler: handler.reply(b"", 0, code, {k.replace("_", "-"): v for k, v in headers.items()})


def cut(handler):
    handler.reply(BODY[:1000], len(BODY))


def rest(handler):
    handler.reply(BODY[1000:], 1560, 206, {"Content-Range": "bytes 1000-2559/2560"})


def login_page(handler):
    handler.reply(b"<html>Log in</html>", 19, headers={"Content-Type": "text/html; charset=utf-8"})


def test_a_file_is_fetched_once_through_a_redirect_into_the_hubs_cache(server, tmp_path, capsys):
    def redirect(handler):
        handler.send_response(302)
        handler.send_header("Location", "/cdn")
        handler.end_headers()

    server.routes = {PATH: redirect, "/cdn": BODY}
    assert FILE.fetch().read_bytes() == BODY
    assert str(FILE.fetch()) == try_to_load_from_cache(FILE.repo, FILE.name, tmp_path / "hf/hub", FILE.commit)
    assert server.requests == [PATH, "/cdn"] and "[####################]" in capsys.readouterr().err


def test_a_cached_blob_serves_offline(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        FILE.fetch()
    blob = tmp_path / "hf/hub/models--org--name/blobs" / FILE.sha256
    blob.parent.mkdir(parents=True)
    blob.write_bytes(BODY)
    assert FILE.fetch() == blob and not server.requests


def test_a_cut_off_cached_file_is_fetched_again(server):
    server.routes[PATH] = BODY
    FILE.fetch().write_bytes(BODY[:9])
    assert FILE.fetch().read_bytes() == BODY


@pytest.mark.parametrize(
    "route, message",
    [
        (lambda handler: handler.reply(BODY[:1000], len(BODY)), "cut short at 1,000 of 2,560"),
        (BODY[:1000], "has 1,000 bytes, not the expected 2,560"),
        (BODY[::-1], "sha256 hash is"),
        (BODY + b"!", "has 2,561 bytes"),
        (None, "403"),
        (lambda handler: threading.Event().wait(2), "timed out"),
        (lambda handler: (handler.reply(BODY[:9], len(BODY)), threading.Event().wait(2)), "timed out"),
    ],
    ids=["cut short", "too short", "wrong hash", "too long", "403", "no reply", "stall"],
)
def test_a_failure_says_why_and_leaves_no_file_in_place(server, tmp_path, monkeypatch, route, message):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.1" if message == "timed out" else "30")
    server.routes[PATH] = route
    with pytest.raises(DownloadError, match=f"{PATH}.*{message}"):
        FILE.fetch()
    assert [file.name for file in files(tmp_path)] in ([], [".w.bin.part"])


def test_with_no_known_size_the_declared_one_is_checked(server, tmp_path):
    server.routes["/x"] = lambda handler: handler.reply(BODY[:5], 10)
    with pytest.raises(DownloadError, match="5 of 10"):
        download(server.url + "/x", tmp_path / "x")


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "{tmp}/out.txt"])
def test_an_archive_cannot_unpack_outside_its_folder(tmp_path, name):
    archive = tmp_path / "x.zip"
    archive.write_bytes(zipped({"fine.txt": "", name.format(tmp=tmp_path): ""}))
    with pytest.raises(ValueError, match="outside its folder"):
        unpack([archive], tmp_path / "a" / "set")
    assert files(tmp_path) == [archive]


def test_eurosat_downloads_itself(server, tmp_path, monkeypatch):
    with pytest.raises(DownloadError, match=f"(?s)403.*zenodo.*{tmp_path}/data/eurosat"):
        datasets.load("eurosat", str(tmp_path / "data"))
    body = zipped({"2750/Forest/Forest_1.jpg": "", "2750/SeaLake/SeaLake_1.jpg": ""})
    pin = replace(datasets.EUROSAT_ZIP, size=len(body), sha256=hashlib.sha256(body).hexdigest())
    monkeypatch.setattr(datasets, "EUROSAT_ZIP", pin)
    server.routes[f"/datasets/torchgeo/eurosat/resolve/{pin.commit}/EuroSAT.zip"] = body
    (tmp_path / "data/eurosat").mkdir(parents=True)
    assert datasets.load("eurosat", str(tmp_path / "data")).names == {
        "Forest": "Forest",
        "SeaLake": "Sea or Lake",
    }


def test_isic_downloads_itself(server, tmp_path, monkeypatch):
    truth, inputs = "ISIC2018_Task3_Training_GroundTruth", "ISIC2018_Task3_Training_Input"
    server.routes[f"/{truth}.zip"] = zipped(
        {f"{truth}/{truth}.csv": "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\nI,0,1,0,0,0,0,0"}
    )
    server.routes[f"/{inputs}.zip"] = zipped({f"{inputs}/I.jpg": ""})
    with pytest.raises(DownloadError, match="not the expected 36,681"):
        datasets.load("isic", str(tmp_path))
    assert not (tmp_path / "isic").exists()
    monkeypatch.setattr(datasets, "ISIC_ZIPS", {path[1:]: pin(body) for path, body in server.routes.items()})
    assert datasets.load("isic", str(tmp_path)).classes["NV"] == [f"{inputs}/I.jpg"]
    assert not (tmp_path / f"{inputs}.zip").exists()


def test_eurosat_falls_back_on_its_second_source(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    server.routes["/EuroSAT_RGB.zip"] = body = zipped(
        {f"EuroSAT_RGB/{x}/1.jpg": "" for x in ("Forest", "River")}
    )
    monkeypatch.setitem(datasets.EUROSAT_ZIPS, "EuroSAT_RGB.zip", pin(body))
    assert list(datasets.load("eurosat", str(tmp_path)).classes) == ["Forest", "River"]
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer made-up", None]


def test_the_token_follows_a_redirect_only_within_the_hub(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up\n")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    elsewhere = server.url.replace("127.0.0.1", "localhost") + "/cdn"  # the same server by another name
    server.routes = {
        PATH: status(307, Location="/moved"),
        "/moved": status(302, Location=elsewhere),
        "/cdn": BODY,
    }
    FILE.fetch()
    assert [headers["Authorization"] for headers in server.headers] == ["Bearer made-up"] * 2 + [None]
    assert {headers["User-Agent"] for headers in server.headers} == {"vtt-fewshot"}


def test_a_busy_server_is_asked_again_when_it_says(server):
    date = formatdate(time.time() + 100, usegmt=True)
    busy = [status(429, Retry_After="7"), status(503), status(500, Retry_After=date), lambda handler: None]
    server.routes[PATH] = [*busy, BODY]
    assert FILE.fetch().read_bytes() == BODY
    assert server.waits == [7, 2, pytest.approx(80, abs=20), 8]


@pytest.mark.parametrize(
    "route, tries, message",
    [
        (status(502), 5, "502"),
        (status(404), 1, "404"),
        (status(429, Retry_After="3600"), 1, "wait of 3,600 s"),
    ],
)
def test_tries_end(server, route, tries, message):
    server.routes[PATH] = route
    with pytest.raises(DownloadError, match=message):
        FILE.fetch()
    assert len(server.requests) == tries


@pytest.mark.parametrize("then", [rest, BODY], ids=["a part", "the whole again"])
@pytest.mark.parametrize(
    "between", [[], [None], [login_page], [b"{}"]], ids=["at once", "403", "page", "JSON"]
)
def test_a_cut_file_continues_in_this_run_or_the_next(server, tmp_path, between, then):
    server.routes[PATH] = [cut, *between, then]
    if between:
        with pytest.raises(DownloadError):
            FILE.fetch()
    assert FILE.fetch().read_bytes() == BODY and len(files(tmp_path)) == 1
    assert server.headers[-1]["Range"] == "bytes=1000-"


@pytest.mark.parametrize("page", [login_page, b"<html>No type</html>", b'{"error": "busy"}', b""])
@pytest.mark.parametrize("name", ["w.safetensors", "w.zip"])
def test_an_error_page_is_never_kept(server, tmp_path, name, page):
    good = zipped({"a": ""}) if name == "w.zip" else safetensors.numpy.save({"a": np.ones(1)})
    file = replace(FILE, name=name, size=None, sha256=None)
    server.routes[PATH.replace("w.bin", name)] = [page, good, good]
    with pytest.raises(DownloadError, match="a web page|not a whole"):
        file.fetch()
    assert not files(tmp_path)
    file.fetch().write_text("<html>Already in the cache</html>")
    assert file.fetch().read_bytes() == good


def test_the_hubs_rate_limit_is_waited_out_and_a_401_names_the_token(server):
    server.routes[PATH] = [status(429, RateLimit='"resolvers";r=0;t=300'), status(401)]
    with pytest.raises(DownloadError, match="401.*HF_TOKEN"):
        FILE.fetch()
    assert server.waits == [301]


@pytest.mark.parametrize(
    "variables, sent",
    [
        ({}, "Bearer saved"),
        ({"HF_TOKEN": "set"}, "Bearer set"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_the_token_is_found_as_the_hubs_client_finds_it(server, tmp_path, monkeypatch, variables, sent):
    for name, value in (variables | {"PLACE": str(tmp_path), "HF_HOME": "$PLACE/home"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("saved\n")
    server.routes[PATH] = BODY
    assert FILE.fetch().is_relative_to(tmp_path / "home/hub") and server.headers[0]["Authorization"] == sent


def test_a_branch_is_followed_to_its_cached_commit(server, tmp_path):
    server.routes[PATH] = BODY
    cached = FILE.fetch()
    (refs := cached.parents[2] / "refs").mkdir()
    (refs / "main").write_text(FILE.commit)
    assert str(cached) == try_to_load_from_cache(FILE.repo, FILE.name, tmp_path / "hf/hub")
    assert replace(FILE, commit="main", size=None, sha256=None).fetch() == cached


def test_an_unknown_certificate_names_the_variable_and_no_other_model(server, monkeypatch):
    def untrusted(*_):
        raise URLError(ssl.SSLCertVerificationError("self-signed certificate"))

    monkeypatch.setattr("plumbing.download.receive", untrusted)
    with pytest.raises(DownloadError, match="set SSL_CERT_FILE") as error:
        backbones.load("clip")
    assert "siglip2" not in str(error.value) and not server.waits
