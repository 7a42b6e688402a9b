"""Weight sync through s3fs, against moto's S3 server on loopback with its access control on."""

import itertools
import json
import os
import socket
import threading
from unittest import mock

import boto3
import fsspec
import pytest
import s3fs
import torch
from moto import settings
from moto.server import DomainDispatcherApplication, create_backend_app
from support import assert_same_bits
from torch import nn
from werkzeug.serving import make_server

from float8comm.distributed import WeightReceiver, WeightSender
from float8comm.export import files

ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "no_proxy": "*",
}
LIST = ["s3:ListBucket", "s3:ListObjects*"]
WRITE = [
    "s3:GetObject",
    "s3:HeadObject",
    "s3:PutObject",
    "s3:CopyObject",
    "s3:*Multipart*",
    "s3:UploadPart",
]
BUCKET, PREFIX = "arn:aws:s3:::bucket", "arn:aws:s3:::bucket/team/*"
ONE_PREFIX = {BUCKET: LIST, PREFIX: [*WRITE, "s3:DeleteObject"]}
# moto checks a batch of deletes against the bucket, where Amazon checks each of its keys.
WITH_BATCHES = ONE_PREFIX | {BUCKET: [*LIST, "s3:DeleteObject*"]}


class Server:
    """Notes each request, and drops the connection of those whose numbers are in ``dropped``."""

    def __init__(self):
        self.requests, self.dropped, self.serves_dropped = [], (), False
        self._moto, self._names = DomainDispatcherApplication(create_backend_app), itertools.count()
        self.http = make_server("127.0.0.1", 0, self, threaded=True)
        self.url = f"http://127.0.0.1:{self.http.port}"
        self.s3 = boto3.client("s3", endpoint_url=self.url)
        self._iam = boto3.client("iam", endpoint_url=self.url)

    def __call__(self, environ, start_response):
        is_dropped = len(self.requests) in self.dropped
        self.requests.append(f"{environ['REQUEST_METHOD']} {environ['RAW_URI']}")
        if not is_dropped:
            return self._moto(environ, start_response)
        if self.serves_dropped:
            list(self._moto(environ, lambda *_: None))
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError

    def as_owner(self):
        return mock.patch.object(settings, "INITIAL_NO_AUTH_ACTION_COUNT", float("inf"))

    def log_in(self, rights):
        """Gives senders and receivers that are made from now on a new key with these rights."""
        user = {"UserName": f"user{next(self._names)}-{self.http.port}"}
        rules = [{"Effect": "Allow", "Resource": r, "Action": a} for r, a in rights.items()]
        policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
        with self.as_owner():
            self._iam.create_user(**user)
            self._iam.put_user_policy(**user, PolicyName="rights", PolicyDocument=policy)
            key = self._iam.create_access_key(**user)["AccessKey"]
        fsspec.config.conf["s3"] = {
            "endpoint_url": self.url,
            "key": key["AccessKeyId"],
            "secret": key["SecretAccessKey"],
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }

    def keys(self, prefix):
        with self.as_owner():
            pages = self.s3.get_paginator("list_objects_v2").paginate(
                Bucket="bucket", Prefix=prefix
            )
            return {item["Key"] for page in pages for item in page.get("Contents", ())}

    def put(self, keys):
        with self.as_owner():
            for key in keys:
                self.s3.put_object(Bucket="bucket", Key=key, Body=b"")


@pytest.fixture
def server():
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.dict(fsspec.config.conf),
        mock.patch.object(s3fs.S3FileSystem, "retries", 1),
        mock.patch.object(settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0),
    ):
        server = Server()
        threading.Thread(target=server.http.serve_forever, daemon=True).start()
        with server.as_owner():
            server.s3.create_bucket(Bucket="bucket")
        server.log_in(ONE_PREFIX)
        yield server
        server.http.shutdown()
        server.http.server_close()


class Run:
    def __init__(self, prefix, **options):
        self.url, self.model = f"s3://bucket/{prefix}", nn.Linear(64, 64)
        self.sender = WeightSender(self.model, self.url, dtype=torch.float32, **options)
        self.receiver = WeightReceiver(self.url)

    def step(self):
        self.model.bias.data += 1
        return self.sender.send()

    def receive(self):
        assert_same_bits(dict(self.receiver.weights()), self.model.state_dict())
        return self.receiver.version


def test_a_key_with_rights_on_one_prefix_sends_and_prunes(server):
    run = Run("team/run", complete_every=3)
    server.put(own := {"team/run/notes.txt", "team/run2/000000001.json"})
    for version in range(1, 9):
        assert run.step() == run.receive() == version
    ours = server.keys("team/run/0")
    assert {int(key[9:18]) for key in ours} == {5, 6, 7, 8} and len(ours) == 9
    assert own <= server.keys("team/")
    with pytest.raises(PermissionError):
        Run("other/run").step()


def test_a_file_of_several_parts(server):
    model = nn.Linear(4096, 4096)
    WeightSender(model, "s3://bucket/team/large", dtype=torch.float32).send()
    assert any("partNumber=2" in request for request in server.requests)
    assert_same_bits(dict(WeightReceiver("s3://bucket/team/large").weights()), model.state_dict())


def test_a_key_that_may_not_delete_sends_and_warns(server):
    server.log_in({BUCKET: LIST, PREFIX: WRITE})
    for version in 1, 3:
        run = Run("team/kept", complete_every=1)
        with pytest.warns(UserWarning, match="could not remove old versions: Access Denied"):
            assert [run.step(), run.step()] == [version, version + 1]
        assert run.receive() == version + 1


def test_a_mistyped_bucket_is_an_error_and_is_not_made(server):
    server.log_in({"*": "s3:*"})
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        WeightSender(nn.Linear(4, 4), "s3://bukcet/run").send()
    with pytest.raises(OSError, match="bukcet"):
        WeightReceiver("s3://bukcet/run").weights()
    with server.as_owner():
        assert [bucket["Name"] for bucket in server.s3.list_buckets()["Buckets"]] == ["bucket"]


@pytest.mark.filterwarnings("ignore:WeightSender could not remove")
@pytest.mark.parametrize("drop", ["request", "reply", "from then on"])
def test_a_connection_that_drops_at_each_request_of_a_send(server, drop):
    server.serves_dropped, outcomes = drop == "reply", []
    for step in itertools.count():
        run = Run(prefix := f"team/{drop[:3]}{step}", complete_every=1)
        run.step()
        before, first = server.keys(f"{prefix}/"), len(server.requests) + step
        # aiohttp repeats a request once, whatever botocore is told.
        server.dropped = range(first, first + (10**9 if drop == "from then on" else 2))
        try:
            outcome = run.step()
        except (OSError, RuntimeError) as error:
            outcome = error
        server.dropped = ()
        if len(server.requests) <= first:
            break
        outcomes.append(outcome)
        dict(run.receiver.weights())
        if isinstance(outcome, RuntimeError):
            assert drop == "from then on" and "cannot tell" in str(outcome)
        elif isinstance(outcome, OSError):
            assert run.receiver.version == 1
            assert drop == "from then on" or server.keys(f"{prefix}/") == before
        else:
            assert outcome == run.receive() == 2
        following = run.receiver.version + 1
        assert run.step() == run.receive() == following
    assert isinstance(outcomes[0], OSError) and outcomes[-1] == 2


def test_a_connection_that_drops_at_each_request_of_a_receiver(server):
    run = Run("team/read")
    run.step(), run.step()
    for step in itertools.count():
        run.receiver, first = WeightReceiver(run.url), len(server.requests) + step
        server.dropped = range(first, 10**9)
        try:
            run.receive()
            break
        except OSError:
            server.dropped = ()
        assert run.receiver.version is None and run.receive() == 2
    assert step > 4


def test_the_requests_of_a_prune(server):
    """The files are those of 40 versions from 49 ranks."""
    server.log_in(WITH_BATCHES)
    run = Run("team/many", complete_every=1)
    for version in range(1, 41):
        folder = f"team/many/{files.folder_name(version, files.new_id())}"
        server.put([f"team/many/{files.manifest_name(version)}"])
        server.put(f"{folder}/{rank:05}.delta" for rank in range(49))
    real, counts = files.Directory.remove_up_to, []

    def counted(*args):
        before = len(server.requests)
        real(*args)
        counts.append(len(server.requests) - before)

    with mock.patch.object(files.Directory, "remove_up_to", counted):
        assert run.step() == 41
        assert len(server.keys("team/many/")) == 3
        assert run.step() == run.receive() == 42
    assert counts[0] <= 2 * 10 and counts[1] <= 10


def test_a_prune_goes_on_past_a_folder_that_is_listed_but_empty(server):
    server.put(["team/empty/000000001-0123456789abcdef/"])
    run = Run("team/empty", complete_every=1)
    assert [run.step() for _ in range(3)] == [1, 2, 3] and run.receive() == 3
    assert {key[11:20] for key in server.keys("team/empty/0") if key[-1] != "/"} == {"000000003"}
