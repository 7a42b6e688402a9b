import itertools
import json
import os
import shutil
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

import faults
import pytest
import torch
from commands import output_of
from support import assert_same_bits, randn
from torch import nn

from float8comm import PerBlock, WireFormat
from float8comm.distributed import WeightReceiver, WeightSender, gather_weights
from float8comm.export import files

pytestmark = [pytest.mark.same_on_any_torch, pytest.mark.one_process]

BLOCKS = WireFormat(granularity=PerBlock([128, 128]))
SAMPLE = Path(__file__).parents[1] / "samples" / "sync-1"


class Run:
    """A trainer that remembers each version, and an engine that follows it."""

    def __init__(self, folder, **options):
        torch.manual_seed(0)
        self.folder, self.model = folder, nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))
        self.sender = WeightSender(self.model, folder, **options)
        self.receiver, self.held, self.versions = WeightReceiver(folder), {}, {None: {}}

    def change(self):
        for parameter in self.model.parameters():
            parameter.data += 1e-5 * torch.randn_like(parameter)

    def state(self):
        return {name: tensor.bfloat16() for name, tensor in self.model.state_dict().items()}

    def step(self, count=1):
        for _ in range(count):
            self.change()
            self.versions[self.sender.send()] = self.state()
        return self

    def receive(self):
        try:
            self.held.update(self.receiver.updates())
        finally:
            assert_same_bits(self.held, self.versions[self.receiver.version])
        return self.receiver.version

    def file(self, pattern):
        [found] = self.folder.glob(pattern)
        return found


@pytest.fixture
def run(tmp_path):
    with mock.patch.object(files, "CHUNK_BYTES", 3000):
        yield Run(tmp_path / "sync", complete_every=5)


def test_only_what_has_changed_is_yielded(run):
    assert run.receive() is None
    assert run.step().receive() == 1
    assert not list(run.receiver.updates())
    for version in range(2, 8):  # through a complete version
        run.model[1].bias.data += 1
        run.sender.send()
        assert [name for name, _ in run.receiver.updates()] == ["1.bias"]
        assert run.receiver.version == version
    WeightSender(run.model, run.folder).send()
    assert not list(run.receiver.updates()) and run.receiver.version == 8


def test_weights_gives_all_of_any_version_and_reads_before_it_returns(run):
    with pytest.raises(OSError, match="holds no version"):
        run.receiver.weights()
    run.step(4)
    for version in (2, 3, 3, 1, None):
        assert_same_bits(dict(run.receiver.weights(version)), run.versions[version or 4])
        assert run.receiver.version == (version or 4)
    with pytest.raises(OSError, match=r"000000005\.json: it is missing"):
        run.receiver.weights(5)
    for version in (0, "4", True):
        with pytest.raises(ValueError, match="positive integer"):
            run.receiver.weights(version)
    outdated, weights = run.receiver.weights(2), run.receiver.weights(3)
    shutil.rmtree(run.folder)
    with pytest.raises(RuntimeError, match="called again"):
        next(outdated)
    assert_same_bits(dict(weights), run.versions[3])


def test_inference_mode_may_come_and_go(run):
    for version, is_on in enumerate([True, False, True], 1):
        run.model[0].weight.data += 1e-3
        with torch.inference_mode(is_on):
            assert run.sender.send() == version
            run.held.update(run.receiver.updates())
        assert torch.equal(run.held["0.weight"], run.model[0].weight.bfloat16())


def test_a_weight_comes_with_its_scales_and_has_the_values_of_gather_weights(tmp_path):
    model = nn.Sequential(nn.Linear(200, 130), nn.Linear(130, 3))
    sender = WeightSender(model, tmp_path, format=BLOCKS, dtype=torch.float32)
    receiver = WeightReceiver(tmp_path)
    sender.send()
    assert_same_bits(dict(receiver.updates()), dict(gather_weights(model)))
    model[0].weight.data *= 2  # which changes no code
    sender.send()
    assert [name for name, _ in receiver.updates()] == ["0.weight", "0.weight_scale_inv"]


def test_every_kind_of_tensor_survives_and_tied_ones_are_written_once():
    model = nn.ModuleDict({"a": nn.Embedding(1000, 8), "b": nn.Linear(8, 1000, bias=False)})
    model.b.weight = model.a.weight
    odd = {
        "mask": torch.tensor([True, False, True]),
        "count": torch.tensor(2**60),
        "nothing": torch.zeros(0, 3),
        "special": torch.tensor([torch.nan, -0.0, torch.inf]),
        "turned": randn(3, 5, seed=0).T,
        "waves": torch.tensor([1 + 2j]),
    }
    for name, tensor in odd.items():
        model.register_buffer(name, tensor)
    url = "memory://kinds"
    sender, receiver, held = WeightSender(model, url, dtype=torch.float32), WeightReceiver(url), {}
    for _ in range(2):
        sender.send()
        held.update(receiver.updates())
        assert_same_bits(held, model.state_dict())
        model.count += 1
        model.mask.logical_not_(), model.special.neg_(), model.a.weight.data[3].zero_()
    assert files.Directory(url).manifest(1).wholes[0].nbytes < 1.05 * model.a.weight.nbytes


@pytest.mark.parametrize(("format", "most"), [(None, 0.012), (BLOCKS, 0.003)])
def test_the_bytes_of_a_small_step(tmp_path, format, most):
    model = nn.Linear(2048, 2048, bias=False)
    model.weight.data = 0.02 * randn(2048, 2048, seed=0)
    sender = WeightSender(model, tmp_path, format=format)
    sender.send()
    model.weight.data += 2e-7 * randn(2048, 2048, seed=1)
    sender.send()
    written = [*tmp_path.glob("*2.json"), *tmp_path.glob("000000002-*/*")]
    assert most / 4 < sum(file.stat().st_size for file in written) / (2 * 2048**2) < most


def test_late_and_lagging_receivers_and_the_removal_of_old_files(run):
    run.step().receive()
    (own := run.folder / "1767068385.json").write_text("the user's own")
    assert run.step(3).receive() == 4
    run.step(3)
    run.file("000000006-*/*.whole").write_bytes(b"")  # one that lags a little reads only deltas
    assert run.receive() == 7
    assert run.step(10).receive() == 17
    own.unlink()
    kept = sorted(int(file.stem) for file in run.folder.glob("*.json"))
    assert kept == [*range(12, 18)] and len(list(run.folder.glob("0*"))) == 2 * 6
    assert len(list(run.folder.iterdir())) == 2 * 6 + 1  # the claim
    assert_same_bits(dict(WeightReceiver(run.folder).updates()), run.held)


def test_large_changes_bring_a_complete_version_sooner(run):
    for _ in range(3):
        nn.init.normal_(run.model[0].weight), nn.init.normal_(run.model[1].weight)
        run.step()
    run.step()
    assert run.file("000000004-*/*.whole")


def cut(data):
    return [data[:length] for length in (0, 10, len(data) // 2, len(data) - 1)]


def flipped(data):
    places = [*range(0, 60, 3), *range(60, len(data), max(len(data) // 40, 1)), len(data) - 1]
    return [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]


@pytest.mark.parametrize("pattern", ["000000003-*/*", "000000002.json", "000000001-*/*"])
@pytest.mark.parametrize("damage", [cut, flipped, lambda _: [None]])
def test_damage_is_named_before_any_tensor_and_a_repair_is_used(run, pattern, damage):
    run.step()
    version = None if "1" in pattern else run.receive()
    file = run.step(2).file(pattern)
    sound = file.read_bytes()
    for data in damage(sound):
        file.unlink() if data is None else file.write_bytes(data)
        with pytest.raises(OSError, match=str(file)):
            run.receive()
        assert run.receiver.version == version
    file.write_bytes(sound)
    assert run.receive() == 3


@pytest.mark.parametrize("removed", ["000000002.json", "*.json"])
def test_a_half_read_version_that_then_disappears_is_never_yielded(run, removed):
    run.step().receive()
    file = run.step().file("000000002-*/*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OSError, match="cut short"):
        run.receive()
    for manifest in run.folder.glob(removed):
        manifest.unlink()
    assert run.receive() == 1
    assert run.step().receive() == 3


def test_old_files_that_cannot_be_removed_only_warn(run):
    denied = mock.patch.object(files.Directory, "remove_up_to", side_effect=PermissionError)
    with denied, pytest.warns(UserWarning, match="could not remove"):
        assert run.step(7).receive() == 7
    assert len(list(run.folder.glob("*/*.whole"))) == 2


def test_a_later_complete_version_heals_damage(run):
    run.step().receive()
    file = run.step().file("000000002-*/*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OSError, match="cut short"):
        run.receive()
    assert run.step(5).receive() == 7


def test_the_file_of_another_version_and_a_damaged_copy_are_noticed(run):
    run.step(2).receive()
    file = run.step().file("000000003-*/*")
    sound = file.read_bytes()
    shutil.copy(run.file("000000002-*/*"), file)
    with pytest.raises(OSError, match=str(file)):
        run.receive()
    file.write_bytes(sound)
    run.receiver._chunks[0][0].values[0] += 1
    with pytest.raises(OSError, match="did not give the sender's weights"):
        run.receive()
    assert run.receive() == 3


def test_versions_that_are_removed_while_they_are_read(run):
    run.step(3)
    records = files.Directory.records

    def overtaken(directory, file):
        if file.name.startswith("000000002"):
            run.step(9)
        return records(directory, file)

    with mock.patch.object(files.Directory, "records", overtaken):
        assert run.receive() == 12


def sizes_in(folder):
    return {path: path.is_file() and path.stat().st_size for path in folder.rglob("*")}


@pytest.mark.filterwarnings("ignore:WeightSender could not remove")
@pytest.mark.parametrize("fault", faults.KINDS)
@pytest.mark.parametrize("sent", ["first", "delta", "complete", "restarted"])
def test_a_fault_at_each_write_rename_and_delete(tmp_path, sent, fault):
    for step in itertools.count():
        run = Run(tmp_path / str(step), complete_every=2)
        last = run.step({"first": 0, "delta": 3}.get(sent, 4)).receive() or 0
        if sent == "restarted":
            run.sender = WeightSender(run.model, run.folder, complete_every=2)
        run.folder.mkdir(exist_ok=True)
        (own := run.folder / "notes.json").write_text("the user's own")
        before = sizes_in(run.folder)
        run.change()
        run.versions[last + 1] = run.state()
        outcome = faults.outcome_of(run.sender.send, fault, step)
        if not outcome.was_reached:
            break
        newest = run.receive() or 0
        assert_same_bits(dict(WeightReceiver(run.folder).updates()), run.held)
        if fault == "kill":
            assert newest in (last, last + 1)
            run.sender = WeightSender(run.model, run.folder)
        elif outcome.error is None:
            assert newest == last + 1
        elif isinstance(outcome.error, OSError):
            assert newest == last
            left = sizes_in(run.folder).keys() - before.keys()
            assert fault == "outage" or all(path.name.startswith("sender-") for path in left)
        else:
            assert fault == "outage" and "cannot tell" in str(outcome.error)
        assert run.step().receive() == newest + 1
        assert own.read_text() == "the user's own"
        assert not list(run.folder.glob("*.new")) and run.file("sender-*")
        # A complete version removes what a prune that was cut short has left.
        run.sender = WeightSender(run.model, run.folder)
        assert run.step().receive() == newest + 2
        assert len(sizes_in(run.folder)) == 5  # with a manifest, its folder and one data file
    assert step >= 8


def test_a_new_sender_makes_room_before_it_writes(run):
    run.step()
    (left := run.folder / "000000002-0123456789abcdef").mkdir()
    (left / "00007.whole").write_text("of a sender that was killed")
    full = mock.patch.object(files.RecordWriter, "add", side_effect=OSError("No space"))
    with full, pytest.raises(OSError, match="No space"):
        WeightSender(run.model, run.folder).send()
    assert not left.exists() and run.receive() == 1


@pytest.mark.parametrize("emptied", [False, True])
def test_the_older_of_two_senders_raises(run, emptied):
    older = run.step(2).sender
    if emptied:
        shutil.rmtree(run.folder)
    run.sender = WeightSender(run.model, run.folder)
    newest = run.step(2).receive()
    before = sizes_in(run.folder)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="a newer WeightSender has taken over"):
            older.send()
    assert sizes_in(run.folder) == before and run.step().receive() == newest + 1


@pytest.mark.filterwarnings("ignore:WeightSender could not remove")
def test_a_takeover_at_each_write_of_the_older_sender(tmp_path):
    for step in itertools.count():
        older = Run(tmp_path / str(step), complete_every=2).step(4)
        newer = Run(older.folder)
        outcome = faults.outcome_of(older.sender.send, partial(newer.step, 2), step)
        if not outcome.was_reached:
            break
        assert newer.receive() == (6 if outcome.error else 7)
        with pytest.raises(RuntimeError, match="taken over"):
            older.sender.send()
        assert newer.step().receive() == max(newer.versions.keys() - {None})
    assert step >= 8


def test_a_directory_of_another_model_is_refused_and_kept(run):
    before = sizes_in(run.step(2).folder)
    wider = nn.Sequential(*(nn.Linear(50, 40) for _ in range(3)))
    for other, message in (wider, r"0.weight is \(40, 40\) there"), (run.model[:2], "2.bias"):
        with pytest.raises(ValueError, match=f"{run.folder}.* another model.*{message}"):
            WeightSender(other, run.folder).send()
    assert sizes_in(run.folder) == before and run.step().receive() == 3
    assert WeightSender(run.model, run.folder, dtype=torch.float32).send() == 4


@pytest.mark.parametrize("sent_before", [0, 2])
def test_the_users_files_are_kept_whatever_their_names(run, sent_before):
    run.step(sent_before)
    own = ["000000007.json", "000000001.json.new", "000000001-0123456789abcdef/notes.txt"]
    for path in (own := [run.folder / name for name in own]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    assert run.step(12).receive() == 19
    assert all(path.read_text() == "{}" for path in own)
    assert not (run.folder / "000000008.json").exists()
    (run.folder / "999999999.json").touch()
    with pytest.raises(OSError, match=r"no version can follow .*999999999\.json"):
        run.step()


def test_buffers_keep_their_dtype(tmp_path):
    model = nn.Linear(4, 4)
    model.register_buffer("router_bias", 1 + torch.arange(16) / 400)
    WeightSender(model, tmp_path).send()
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    found = dict(WeightReceiver(tmp_path).updates())
    assert_same_bits(found, expected | {"router_bias": model.router_bias})


@pytest.mark.parametrize(
    ("master", "dtype", "value"),
    [
        (torch.float32, torch.float16, 1e5),
        (torch.bfloat16, torch.float16, -1e5),
        (torch.float64, torch.bfloat16, 1e40),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_named(tmp_path, master, dtype, value):
    model = nn.Linear(4, 4, dtype=master)
    model.bias.data[:3] = torch.tensor([torch.inf, torch.nan, 65000])
    (sender := WeightSender(model, tmp_path, dtype=dtype)).send()
    expected = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    model.bias.data[3] = value
    with pytest.raises(ValueError, match=f"bias has a value .* which {dtype} cannot hold"):
        sender.send()
    found = dict(WeightReceiver(tmp_path).updates())
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_directory_that_is_emptied_for_a_new_run(run):
    run.step(2).receive()
    shutil.rmtree(run.folder)
    run.model[0].weight.data += 1
    run.sender = WeightSender(run.model, run.folder)
    assert run.step(3).receive() == 3
    shutil.rmtree(run.folder)
    assert run.step().receive() == 4


def test_a_loop_that_ends_early_loses_nothing_and_tensors_are_the_callers(run):
    run.step().receive()
    run.step()
    next(older := run.receiver.updates())[1].zero_()
    assert run.receiver.version == 1 and run.receive() == 2
    with pytest.raises(RuntimeError, match="called again"):
        next(older)


def rewrite_manifest(folder, number, **changes):
    """Changes fields, and gives it a right checksum."""
    stored = json.loads((file := folder / files.manifest_name(number)).read_text())
    stored["content"] |= changes
    stored["crc32"] = zlib.crc32(json.dumps(stored["content"], sort_keys=True).encode())
    file.write_text(json.dumps(stored))
    return file


@pytest.mark.parametrize("name", ["../outside/0.whole", "/etc/hostname", "file:///0.whole"])
def test_a_name_outside_the_directory_is_refused(run, name):
    rewrite_manifest(run.step().folder, 1, wholes=[[name, 100, 1]])
    with pytest.raises(OSError, match="no file of this directory"):
        run.receive()


@pytest.mark.parametrize(
    "entry",
    [
        ["0.weight", [41, 40], "bfloat16", None],
        ["0.weight", [39, 40], "bfloat16", None],
        ["0.weight", [1600], "bfloat16", None],
        ["0.weight", [2**20, 2**20], "bfloat16", None],
        ["0.weight", [-40, -40], "bfloat16", None],
        ["0.weight", [40.0, 40], "bfloat16", None],
        ["0.weight", [40, 40], "float32", None],
        ["0.weight", [40, 40], "nothing", None],
        ["0.weight", [40, 40], "bfloat16", "absent"],
        ["absent", [], "bfloat16", None],
        ["empty", [0, 2**70], "bfloat16", None],
        [7, [40, 40], "bfloat16", "0.weight"],
        ["0.weight"],
        None,
    ],
)
def test_a_manifest_that_does_not_describe_its_files(run, entry):
    file = rewrite_manifest(run.step().folder, 1, tensors=[[entry]])
    with pytest.raises(OSError, match=str(file)):
        run.receive()


@pytest.mark.parametrize(
    ("boxes", "fills"),
    [
        ([((0, 0), (2, 4)), ((2, 0), (2, 1)), ((2, 1), (2, 3))], True),
        ([((0, 0), (4, 4)), ((1, 0), (2, 4))], True),
        ([((0, 0), (2, 4)), ((1, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((3, 0), (2, 4))], False),
        ([((0, 0), (2, 4)), ((-2, 0), (2, 4))], False),
    ],
)
def test_pieces_must_fill_their_tensor(tmp_path, boxes, fills):
    WeightSender(nn.Linear(4, 4, bias=False), tmp_path).send()
    directory = files.Directory(tmp_path)
    with directory.writing_records(directory.manifest(1).wholes[0].name) as writer:
        header = {"dtype": "bfloat16", "pieces": [("weight", *box) for box in boxes]}
        writer.add(header, torch.ones(24, dtype=torch.bfloat16))
    if fills:
        assert dict(WeightReceiver(tmp_path).updates())["weight"].eq(1).all()
    else:
        with pytest.raises(OSError, match=r"000000001\.json: its files do not hold weight"):
            WeightReceiver(tmp_path).weights()


@pytest.mark.parametrize("header", [{}, [], {"changed": "1"}, {"changed": "1", "checksum": 0}])
@pytest.mark.parametrize("pattern", ["000000001-*/*", "000000002-*/*"])
def test_a_record_of_nonsense_with_a_right_checksum(run, pattern, header):
    sound = (file := run.step(2).file(pattern)).read_bytes()
    with files.Directory(run.folder).writing_records(f"{file.parent.name}/{file.name}") as writer:
        for _ in range(20):
            writer.add(header, torch.full([64], 255, dtype=torch.uint8))
    with pytest.raises(OSError, match=str(file)):
        run.receive()
    file.write_bytes(sound)
    assert run.receive() == 2


def test_a_manifest_with_too_few_deltas(run):
    file = rewrite_manifest(run.step(2).folder, 2, deltas=[])
    with pytest.raises(OSError, match=str(file)):
        run.receive()


def test_the_limits_of_a_manifest(run):
    file = run.step().file("*.json")
    os.truncate(file, 6 << 30)
    with pytest.raises(OSError, match=f"{file}.* the limit is 134217728"):
        run.receive()
    for text in "[" * 100_000, '{"]":' * 33, '["\\\\", "\\"]", ' * 33:
        file.write_text(text)
        with pytest.raises(OSError, match=f"{file}.* nested over 32"):
            run.receive()
    run.model.register_buffer('"' + "[" * 40, torch.ones(1).bfloat16())  # which is no nesting
    assert run.step().receive() == 2
    with mock.patch.object(files, "MAX_JSON_BYTES", 300), pytest.raises(ValueError, match="300"):
        run.step(5)


def test_a_newer_format_is_named(run):
    file = run.step().file("*.json")
    file.write_text(json.dumps({"format": 2}))
    with pytest.raises(OSError, match="has format 2"):
        run.receive()


def test_format_1_opens():
    found = dict((receiver := WeightReceiver(SAMPLE)).updates())
    assert_same_bits(found, torch.load(SAMPLE / "expected.pt"))
    assert receiver.version == 3


def test_a_sender_goes_on_in_format_1(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sync")
    held = dict((receiver := WeightReceiver(folder)).updates())
    model = nn.Sequential(nn.Linear(20, 12), nn.BatchNorm1d(12))
    sender = WeightSender(model, folder, dtype=torch.float32)
    for version in 4, 5:
        model[0].bias.data += 1
        assert sender.send() == version
        held.update(receiver.updates())
        assert_same_bits({name: held[name] for name in model.state_dict()}, model.state_dict())
    assert {path.name[:9] for path in folder.glob("0*")} == {"000000004", "000000005"}
    assert (folder / "expected.pt").exists()


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"model": {}}, TypeError, "nn.Module"),
        ({"model": WithExtraState(1, 1)}, TypeError, "_extra_state is a dict"),
        ({"directory": None}, TypeError, "directory=None"),
        ({"directory": "nowhere://x"}, ValueError, "nowhere"),
        ({"directory": "memory://run[0]"}, ValueError, "for a pattern"),
        ({"format": "fp8"}, TypeError, "not a WireFormat"),
        ({"format": WireFormat(torch.int8)}, ValueError, "FP8"),
        ({"dtype": torch.int8}, TypeError, "dtype=torch.int8"),
        ({"complete_every": 0}, ValueError, "complete_every=0"),
    ],
)
def test_bad_input(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        WeightSender(**{"model": nn.Linear(1, 1), "directory": tmp_path} | options)


@pytest.mark.slow
def test_export_is_imported_only_when_one_of_its_names_is_used():
    code = """
import sys
import float8comm.distributed as dist8
print("float8comm.export" in sys.modules, "WeightSender" in dir(dist8), hasattr(dist8, "Sender"))
from float8comm.distributed import *
print(WeightSender.__module__)
"""
    assert output_of("-c", code).split() == ["False", "True", "False", "float8comm.export.sender"]
