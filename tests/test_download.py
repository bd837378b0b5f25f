import hashlib
import io
import threading
import zipfile
from dataclasses import replace

import pytest
from huggingface_hub import try_to_load_from_cache

from harness import datasets
from harness.download import DownloadError, HubFile, download
from harness.files import unpack

BODY = bytes(range(256)) * 10
FILE = HubFile("org/name", "c" * 40, "w.bin", len(BODY), hashlib.sha256(BODY).hexdigest())
PATH = f"/org/name/resolve/{FILE.commit}/w.bin"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in contents.items():
            archive.writestr(name, text)
    return buffer.getvalue()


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
        (BODY[::-1], "sha256 hash is"),
        (BODY + b"!", "larger than"),
        (None, "403"),
        (lambda handler: threading.Event().wait(2), "timed out"),
        (lambda handler: (handler.reply(BODY[:9], len(BODY)), threading.Event().wait(2)), "timed out"),
    ],
    ids=["cut short", "wrong hash", "too long", "403", "no reply", "stall"],
)
def test_a_failure_says_why_and_leaves_no_file(server, tmp_path, monkeypatch, route, message):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.3" if message == "timed out" else "30")
    server.routes[PATH] = route
    with pytest.raises(DownloadError, match=f"{PATH}.*{message}"):
        FILE.fetch()
    assert not files(tmp_path)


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
    server.routes[f"/{inputs}.zip"] = body = zipped({f"{inputs}/I.jpg": ""})
    with pytest.raises(DownloadError, match="md5 hash"):
        datasets.load("isic", str(tmp_path))
    assert not (tmp_path / "isic").exists()
    monkeypatch.setitem(datasets.ISIC_ZIPS, f"{inputs}.zip", f"md5:{hashlib.md5(body).hexdigest()}")
    assert datasets.load("isic", str(tmp_path)).classes["NV"] == [f"{inputs}/I.jpg"]
    assert not (tmp_path / f"{inputs}.zip").exists()
