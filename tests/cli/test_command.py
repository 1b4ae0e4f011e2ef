import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import geoprobe as gp
from geoprobe.cli.main import list_commands, main

GEOPROBE = Path(sys.executable).parent / "geoprobe"
WITHOUT_TORCH = [sys.executable, "-P", Path(__file__).parents[1] / "without_torch.py"]


def _restore_sigint():  # a shell's background jobs ignore it
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def probe(tiny_folder, inputs):
    return ["probe", "--model", str(tiny_folder), "--concept", str(inputs / "number.tsv")]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_resumes_and_a_new_process_gives_the_same_result(
    probe, tiny_run, inputs, tmp_path
):
    flags = [f"--examples={inputs}/examples.tsv", "--methods=rlace", f"--out={tmp_path}/run"]
    command = [*WITHOUT_TORCH, *probe, *flags]
    environment = os.environ | {"GEOPROBE_CACHE": str(tmp_path / "cache")}
    for signal_number, stage in ((signal.SIGKILL, "states"), (signal.SIGINT, "fits")):
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=_restore_sigint
        ) as process:
            while not list(tmp_path.glob(f"cache/{stage}/*.safetensors")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode in (-signal.SIGKILL, 130) and not (tmp_path / "run").exists()
    stages = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.safetensors")}

    completed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in stages.items())
    run = gp.load_run(tmp_path / "run")
    assert run.to_rows() == [row for row in tiny_run.to_rows() if row["method"] == "rlace"]
    assert completed.stdout.strip() == repr(run) and "higher is better" in completed.stdout


def test_examples_take_several_files(probe, tiny_run, inputs, tmp_path, capsys):
    header, *rows = (inputs / "examples.tsv").read_text().splitlines()
    files = [tmp_path / "a.tsv", tmp_path / "b.tsv"]
    for file, part in zip(files, (rows[:150], rows[150:]), strict=True):
        file.write_text("\n".join([header, *part]))
    assert (
        main(
            [
                *probe,
                "--examples",
                *map(str, files),
                "--methods=leace",
                "--details",
                f"--out={tmp_path}/r",
            ]
        )
        == 0
    )
    assert gp.load_run(tmp_path / "r").settings["contexts"] == tiny_run.settings["contexts"]
    output = capsys.readouterr().out
    assert output.startswith("Verdict: supported.") and "Bits about" in output


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_steer_in_a_new_process_prints_what_the_library_gives(
    saved_run, tiny_run, tiny_model, tiny_folder, tmp_path
):
    moved, prompt = shutil.copytree(tiny_folder, tmp_path / "moved"), "The old cat near the door"
    command = [
        *WITHOUT_TORCH,
        "steer",
        "--run",
        saved_run,
        "--value",
        "pl",
        "--prompt",
        prompt,
        "--model",
        moved,
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for value, mode in ((None, "all-words"), ("pl", "all-words"), ("pl", "concept-words")):
        for text in gp.steer(tiny_model, tiny_run, value, [prompt] * 3, mode=mode):
            assert prompt + text.marked in output
    assert "No intervention" in output and ":pl]" in output


def test_lexicon_writes_a_list_that_loads(tmp_path):
    def sentence(subject, verb, tag, number):
        features = f"Mood=Ind|Number={number}|Person=3|Tense=Pres|VerbForm=Fin"
        return (
            f"1\t{subject}\tcat\tNOUN\tNN\tNumber={number}\t2\tnsubj\t_\t_\n"
            f"2\t{verb}\twalk\tVERB\t{tag}\t{features}\t0\troot\t_\t_\n\n"
        )

    text = sentence("cat", "walks", "VBZ", "Sing") + sentence("cats", "walk", "VBP", "Plur")
    (tmp_path / "a.conllu").write_text(text * 5)
    command = ["lexicon", "--corpus", f"{tmp_path}/a.conllu", "--out", f"{tmp_path}/words.tsv"]
    assert [main(command), main(command)] == [0, 2]
    assert gp.load_concept(tmp_path / "words.tsv").lexemes == (("walks", "walk"),)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["prob"], "no command 'prob'"),
        (["probe", "--colour"], "colour"),
        (["probe", "stray"], "stray"),
        (["probe", "--rank", "one"], "rank"),
        (["probe", "--concept", "absent.tsv"], "absent.tsv"),
        (["probe", "--methods", "lace"], "no method"),
        (["probe", "--model", "./no/such/folder"], "neither a directory nor a hub name"),
        (["probe", "--model", "{run}"], "no config.json"),
        (["probe", "--out", "{run}"], "--overwrite"),
        (["probe", "--out", "{run}/results.json/below"], "cannot be made a folder"),
        (["steer", "--run", "{run}"], "--value"),
        (["steer", "--run", "{run}", "--value", "dual"], "choose from sg, pl"),
        (["steer", "--run", "{run}/subspaces", "--value", "pl"], "no results.json"),
        (["probe", "--model", "./unread", "--examples", "absent.tsv"], "absent.tsv"),
        (["probe", "--model", "./unread", "--text", "absent.txt"], "absent.txt"),
        (["probe", "--model", "./unread", "--subspace", "absent.npy"], "absent.npy"),
        (["probe", "--model", "./unread", "--ordinary-text", "absent.txt"], "absent.txt"),
        (["lexicon"], "--corpus"),
        (["steer", "--run", "{run}", "--value", "pl", "--erase"], "either --value or --erase"),
        (["steer", "--run", "{run}", "--erase", "--count", "0"], "--count"),
        (
            ["steer", "--run", f"{Path(__file__).parents[1]}/results/trace-format-3", "--erase"],
            "holds a trace",
        ),
        (["report"], "one saved run"),
        (["compare", "{run}"], "two or more"),
        (["compare", "unread", "unread", "--out", "{run}"], "holds a run"),
    ],
)
def test_invalid_input_gives_one_line(saved_run, capsys, arguments, expected_message):
    assert main([argument.format(run=saved_run) for argument in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and expected_message in line


def test_a_missing_network_gives_one_line(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    completed = subprocess.run([GEOPROBE, "probe"], env=environment, capture_output=True, text=True)
    (line,) = completed.stderr.splitlines()
    assert completed.returncode == 2 and "openai-community/gpt2" in line and "network" in line


@pytest.mark.parametrize("command", [[], *([name] for name in list_commands())])
def test_help_is_short_and_has_examples(capsys, command):
    assert main([*command, "--help"]) == 0
    text = capsys.readouterr().out
    assert "Example" in text and len(text.splitlines()) < 45
