"""The cache from which generate, chat and serve start."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from architectures import quantized
from served import served
from tiny import byte_tokenizer

import fewbits as fb
from fewbits.checkpoints import stamps
from fewbits.cli import cache_slot, runnable
from fewbits.cli.render.terminal import printable
from fewbits.kernels.base import memory
from fewbits.kernels.native import KERNELS
from fewbits.models import load
from fewbits.runtime.cached import entries
from fewbits.utils import threads
from fewbits.utils.files import FileStamp

REPLY = "Hi", "--max-new-tokens", 12


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start") / "m"
    fb.save_model(quantized("llama", fb.Recipe("int4:g32")), folder, tokenizer=byte_tokenizer())
    (folder / "fewbits-files.json").unlink()  # The tests edit the files.
    return folder


@pytest.fixture
def start(run, saved, monkeypatch):
    """Generates from the folder m. Gives the reply, whether a model was loaded, and stderr."""
    shutil.copytree(saved, "m")
    monkeypatch.setattr(load, "load_model", loads := mock.Mock(wraps=load.load_model))

    def start(*options, model="m"):
        loads.reset_mock()
        status, out, err = run("generate", model, *REPLY, *options)
        for thread in threading.enumerate():
            if thread.name == "fewbits cache":
                thread.join()
        assert status == 0, err
        return out, loads.called, err

    return start


def files(pattern="*.compiled"):
    return sorted(Path(os.environ["FEWBITS_CACHE"]).glob(pattern))


def test_a_second_start_imports_neither_torch_nor_transformers(start, monkeypatch):
    text = start()[0]
    code = """if True:
        import sys
        from fewbits.cli.main import main
        main(sys.argv[1:])
        print(sorted({"torch", "transformers", "rich", "huggingface_hub"} & sys.modules.keys()))
    """
    for name, *arguments in ("generate", *REPLY), ("chat", *REPLY[1:]):
        command = [sys.executable, "-c", code, name, "m", *map(str, arguments)]
        done = subprocess.run(command, input="Hi\n", capture_output=True, encoding="utf-8")
        assert done.stdout.split() == [*text.split(), "[]"], done.stderr
    with served("m") as server:
        turns = [{"role": "user", "content": "Hi"}]
        options = {"model": "m", "messages": turns, "max_tokens": 12, "temperature": 0}
        answer = server.client.chat.completions.create(**options)
        assert printable(answer.choices[0].message.content) + "\n" == text
        if sys.platform == "linux":
            maps = Path(f"/proc/{server.process.pid}/maps").read_text()
            assert str(files()[0]) in maps
            assert "libtorch" not in maps
    monkeypatch.setenv("FEWBITS_CACHE", "off")
    assert start()[:2] == (text, True)


def test_an_entry_is_private_and_serves_every_named_draft_without_being_read(start):
    text = start("--draft", "none")[0]
    assert [path.stat().st_mode & 0o077 for path in files("*")] == [0, 0]
    digests = mock.Mock(wraps=entries.xxhash)
    with mock.patch.object(entries, "xxhash", digests):
        assert start("--draft", "lookup")[:2] == start()[:2] == (text, False)
    hashed = [len(call.args[0]) for call in digests.xxh3_64_intdigest.call_args_list]
    assert 0 < max(hashed) < files()[0].stat().st_size / 4
    with mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1):
        assert start()[1]


def test_a_first_start_frees_the_model_in_torch(start, monkeypatch):
    weights, real, make = [], runnable._load, runnable.Core

    def watched(*arguments):
        weights.append(weakref.ref((model := real(*arguments)).model.layers[0].mlp.up_proj))
        return model

    monkeypatch.setattr(runnable, "_load", watched)
    monkeypatch.setattr(runnable, "Core", lambda *x: weights.append(weights[0]()) or make(*x))
    start()
    assert weights[1] is None


def test_a_change_of_any_file_is_seen(start):
    first = start()[0]
    # The size, the inode and the time of the template all stay as they were.
    before = (path := Path("m/chat_template.jinja")).stat()
    path.write_text(path.read_text().replace("<s>{{", "abc{{"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    text, was_loaded, _ = start()
    assert was_loaded
    assert text != first
    Path("m/run.log").write_text("Loading never reads this.")
    assert start()[:2] == (text, False)
    Path("m/special_tokens_map.json").write_text("{}")
    assert start()[1]
    assert len(files()) == 1


def test_the_options_and_the_code_are_in_the_key(start, tiny_folder, monkeypatch):
    def with_recipe(weights):
        Path("recipe.toml").write_text(f'weights = "{weights}"')
        return start("--recipe", "recipe.toml", "--method", "nearest", model=tiny_folder)[:2]

    wide, again, narrow = map(with_recipe, ("int8", "int8", "int2"))
    assert again == (wide[0], False)
    assert narrow[0] != wide[0]
    start()
    assert start("--kv-cache", "int4")[1]
    assert not start()[1]
    assert {stamps.__file__, torch.__file__} < {x[0] for x in stamps.code_stamps()}
    with mock.patch.object(cache_slot, "code_stamps", list):
        assert start()[1]
    if len(KERNELS) > 1:
        monkeypatch.setenv("FEWBITS_ISA", "portable")
        count = len(files())
        assert start()[1]
        assert len(files()) == count + 1


def test_a_model_that_changes_while_it_loads_is_not_kept(start, monkeypatch):
    real = runnable._load
    monkeypatch.setattr(runnable, "_load", lambda *x: (real(*x), Path("m/config.json").touch())[0])
    assert "its files changed while they were read" in start()[2]
    assert not files()


@pytest.mark.parametrize(("age", "fraction", "wait"), [(0, 1, 0.02), (1, 0, 1), (9, 0, 0)])
def test_a_new_file_is_read_only_after_its_clocks_next_tick(age, fraction, wait):
    written = 100 * 10**9 + fraction
    with mock.patch.object(stamps, "time") as clock:
        clock.time.return_value = 100 + age
        stamps.wait_until_settled({"file": FileStamp(1, 0, written, 1)})
    assert clock.sleep.call_args.args[0] == pytest.approx(wait, abs=1e-6)


def test_a_damaged_entry_is_made_again(start):
    text = start()[0]
    whole = (path := files()[0]).read_bytes()
    for place in None, 0, 100, len(whole) // 2:
        before, data = path.stat(), bytearray(whole[:-64] if place is None else whole)
        data[place or 0] ^= place is not None
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        out, was_loaded, err = start()
        assert (out, was_loaded, "is damaged" in err) == (text, True, True)
    files("*.seal")[0].unlink()  # as after a kill, or in a copy of the folder
    assert start()[:2] == (text, False)
    assert files("*.seal")


def test_without_room_or_a_folder_it_runs_and_says_why(start, monkeypatch):
    def fill(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(entries.NewEntry, "write", fill):
        text, _, err = start()
    assert "(No space left on device)" in err
    assert not files("*")
    for name, value, cause in ("_SIZE", "1kB", "the limit"), ("", "m/config.json/x", "be written"):
        with monkeypatch.context() as patch:
            patch.setenv(f"FEWBITS_CACHE{name}", value)
            out, _, err = start()
        assert (out, len(err.splitlines())) == (text, 2)
        assert cause in err


def test_a_second_writer_shares_the_first_ones_file_and_a_killed_one_leaves_nothing(start):
    (left := Path(os.environ["FEWBITS_CACHE"], ".fewbits-0123abcd")).mkdir()
    (left / "new").write_text("half")
    left.with_name(f"{left.name}.lock").touch()
    text = start()[0]
    assert len(files("*")) == 2
    inode = files()[0].stat().st_ino
    real = cache_slot.CacheSlot.find
    missing = mock.patch.object(cache_slot.CacheSlot, "find", lambda *x: real(*x) and None)
    with missing, files()[0].open("rb"):  # An open file's inode is not used again.
        assert start()[:2] == (text, True)
    assert files()[0].stat().st_ino == inode


def test_the_least_recently_used_goes_and_the_command_lists_and_clears(start, run, monkeypatch):
    def listed():
        return [each["options"] for each in json.loads(run("cache", "--json")[1])["entries"]]

    start()
    monkeypatch.setenv("FEWBITS_CACHE_SIZE", str(files()[0].stat().st_size * 5 // 2))
    for options in ("--kv-cache", "fp8"), (), ("--kv-cache", "int4"):
        start(*options)
    assert listed() == ["--kv-cache int4", ""]
    assert "2 models" in run("cache")[1]
    (mine := files()[0].with_name("mine.compiled")).touch()
    assert "Removed 2 models" in run("cache", "clear")[1]
    assert files("*") == [mine]
    assert "list and clear" in run("cache", "wipe")[2]
    monkeypatch.setenv("FEWBITS_CACHE_SIZE", "much")
    assert "FEWBITS_CACHE_SIZE must be a size" in run("generate", "m", "Hi")[2]


def test_weights_that_would_fill_the_memory_are_tiled_into_files(start, monkeypatch, run):
    text = start()[0]
    run("cache", "clear")
    monkeypatch.setattr(runnable.sources, "weight_bytes", lambda _: 2**60)
    with mock.patch.object(memory.mmap, "mmap", wraps=memory.mmap.mmap) as maps:
        assert start()[:2] == (text, True)
    assert any(call.args[1] == memory._SLAB for call in maps.call_args_list)
    run("cache", "clear")
    with mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "It is full")):
        assert start()[0] == text


@pytest.mark.exhaustive
def test_the_threads_are_as_many_as_torchs(monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = """if True:
        from fewbits.utils.threads import thread_count
        import fewbits.kernels._core, os
        ours = thread_count()
        import torch
        maps = open("/proc/self/maps") if os.path.exists("/proc") else ()
        runtimes = {line.split()[-1] for line in maps if "gomp" in line}
        print(ours == torch.get_num_threads(), len(runtimes) < 2)
    """
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"True"] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    with mock.patch.dict(sys.modules, torch=None):
        assert threads.thread_count() == 1
