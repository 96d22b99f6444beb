"""The commands and OpenAI's route, on a scripted transcriber."""

import contextlib
import json
import threading

import openai
import pytest
from servers import GOLDEN
from sounds import END, Scripted, encoded, spoken, talk, text_of
from starlette.testclient import TestClient
from support import command

import keras_xformer as kx
from keras_xformer.serving.app import create_app
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import Settings
from keras_xformer.tasks import TASKS

SCRIPT = f"1 {talk(5)}"
DATA, TEXT = encoded(spoken(SCRIPT)[0]), text_of(SCRIPT)


@pytest.fixture
def expected():
    return Scripted().transcribe([DATA])[0]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """What every command opens, in a folder with `talk.wav`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.wav").write_bytes(DATA)
    (tmp_path / "bad.wav").write_bytes(DATA[:30])
    (tmp_path / "m.onnx").touch()
    monkeypatch.setattr("keras_xformer.cli.opening.load_model", lambda *_, **__: scripted)
    return (scripted := Scripted())


def test_the_suffix_picks_the_format(model, expected, tmp_path):
    assert command("transcribe", "m.onnx", "talk.wav").stdout == f"{TEXT}\n"
    for name, start in {"a.SRT": "1\n00:00:0", "a.vtt": "WEBVTT\n\n00:00:0", "a.txt": TEXT}.items():
        assert command("transcribe", "m.onnx", "talk.wav", "--output", name).returncode == 0
        assert (tmp_path / name).read_text().startswith(start)
    flags = "--format", "json", "--language", "de", "--num-beams", "3"
    found = json.loads(command("transcribe", "m.onnx", "talk.wav", *flags).stdout)
    assert found == expected.as_dict() | {"language": "de"}
    assert model.calls[-1][1].num_beams == 3


def test_a_refusal_leaves_the_output_as_it_was(model, tmp_path):
    (output := tmp_path / "a.srt").write_text("mine")
    for arguments, problem in [
        (["bad.wav", "--output", output], "The recording (bad.wav) is damaged"),
        (["none.wav", "--output", output], "No such file"),
        (["talk.wav", "--output", output, "--language", "xx"], "--language must be one of"),
        (["talk.wav", "--output", "a.docx"], "End it in .txt, .srt"),
        (["talk.wav", "--output", "talk.wav", "--format", "srt"], "is the input"),
    ]:
        result = command("transcribe", "m.onnx", *arguments)
        assert result.returncode == 1 and problem in result.stderr
    assert output.read_text() == "mine" and not model.calls


def test_a_model_for_text_does_not_transcribe(tmp_path):
    (tmp_path / "talk.wav").write_bytes(DATA)
    result = command("transcribe", GOLDEN / "1/translator.onnx", tmp_path / "talk.wav")
    assert "does not transcribe" in result.stderr


def test_in_predict_a_damaged_file_fails_alone(model):
    result = command("predict", "m.onnx", stdin="talk.wav\nbad.wav\n\nnone.wav\ntalk.wav\n")
    assert (result.returncode, result.stdout) == (1, f"{TEXT}\n\n\n\n{TEXT}\n")
    assert "Line 2 (bad.wav) is damaged" in result.stderr and "Line 4 (none" in result.stderr


def test_a_folder_stands_for_its_recordings(model, tmp_path):
    result = command("predict", "m.onnx", "--input", ".")
    assert (result.returncode, result.stdout) == (1, f"./bad.wav\t\n./talk.wav\t{TEXT}\n")
    assert command("predict", "m.onnx", "--input", "talk.wav").stdout == f"{TEXT}\n"
    (tmp_path / "bad.wav").unlink()
    assert TASKS["transcribe"].trial.usable(tmp_path) == [str(tmp_path / "talk.wav")]


def test_a_row_for_a_part_of_a_file_is_refused(model, tmp_path):
    table = tmp_path / "t.csv"
    for title, rows, is_whole in [
        ("offset", "talk.wav,0.0,a\nbad.wav,,b", True),
        ("offset", "talk.wav,0,a\nbad.wav,1.5,b", False),
        ("begin_time", "talk.wav,7,a\nbad.wav,9,b", True),  # Where each was cut from.
        ("Start", "talk.wav,0,a\ntalk.wav,2,b", False),
    ]:
        table.write_text(f"path,{title},text\n{rows}\n")
        if is_whole:
            assert kx.read_recordings(table).texts == ["a", "b"]
        else:
            with pytest.raises(ValueError, match=f"line 3, means a part of .*'{title}'"):
                kx.read_recordings(table)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "clips/a.wav,red cat\nclips/b.wav,7\n"),
        ("b.csv", "id,transcript,file_name\n1,red cat,clips/a.wav\n2,7,clips/b.wav\n"),
        ("voice.tsv", "client_id\tpath\tsentence\nx1\ta.wav\tred cat\nx2\tb.wav\t7\n"),
        (
            "nemo.jsonl",
            '{"audio_filepath": "clips/a.wav", "duration": 1, "text": "red cat"}\n'
            '{"audio_filepath": "clips/b.wav", "duration": 1, "text": "7"}\n',
        ),
    ],
)
def test_paths_are_relative_to_their_table(model, tmp_path, name, content):
    (clips := tmp_path / "data/clips").mkdir(parents=True)
    (clips / "a.wav").write_bytes(encoded(spoken("red 0.1 cat")[0]))
    (clips / "b.wav").write_bytes(encoded(spoken("dog")[0]))
    (table := clips.parent / name).write_text(content)
    paths = [str(clips / "a.wav"), str(clips / "b.wav")]
    assert kx.read_recordings(table) == (paths, ["red cat", "7"])
    result = command("evaluate", "m.onnx", "--data", f"data/{name}", "--json")
    assert json.loads(result.stdout) == {"wer": pytest.approx(1 / 3)}
    (clips / "b.wav").unlink()
    with pytest.raises(ValueError, match=r"\d, names .*b\.wav', which is no file"):
        kx.read_recordings(table)


@pytest.fixture(scope="module")
def served():
    models = {"ears": Scripted(), "en-de": kx.load(GOLDEN / "1/translator.onnx")}
    with (
        contextlib.closing(Service(models, Settings(max_upload_mb=1))) as service,
        TestClient(create_app(service, is_local=False)) as http,
    ):
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=http)
        yield client.audio.transcriptions.create, http, models["ears"]


def test_each_response_format_through_openais_client(served, expected):
    create, _, model = served
    assert create(model="ears", file=DATA, temperature=0, prompt="", stream=False).text == TEXT
    for format in ("text", "srt", "vtt"):
        assert create(model="ears", file=DATA, response_format=format) == expected.formatted(format)
    more = {"language": "de", "timestamp_granularities": ["segment"], "temperature": 0.5}
    found = create(model="ears", file=("a.wav", DATA), response_format="verbose_json", **more)
    type(found).model_validate(found.model_dump())  # It has all that the API promises.
    assert (found.text, found.language, found.duration) == (TEXT, "de", expected.duration)
    assert [(x.start, x.end, x.text) for x in found.segments] == expected.segments
    options = model.calls[-1][1]
    assert (options.target_language_id, options.temperature) == (END + 2, 0.5)
    assert create(model="ears", file=("empty.wav", b"")).text == ""


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"prompt": "Names"}, 400, "prompt"),
        ({"stream": True}, 400, "stream"),
        ({"include": ["logprobs"]}, 400, "include"),
        ({"timestamp_granularities": ["word"]}, 400, "timestamp_granularities.0"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"language": "xx"}, 400, None),
        ({"model": "en-de"}, 400, "model"),
        ({"model": "whisper-1"}, 404, "model"),
        ({"file": DATA[:30]}, 400, "file"),
        ({"file": bytes(10**6 + 1)}, 413, None),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(served, fields, status, param):
    with pytest.raises(openai.APIStatusError) as caught:
        served[0](**{"model": "ears", "file": DATA} | fields)
    assert (caught.value.status_code, caught.value.param) == (status, param)


def test_a_body_that_is_no_form_with_a_file_is_refused(served, tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(DATA)
    form = {"content-type": "multipart/form-data; boundary=x"}
    for request, problem in [
        ({"json": {"file": str(path)}}, "must be multipart"),
        ({"files": {"file": (None, str(path))}}, "send the recording itself"),
        ({"files": {"model": (None, "ears")}}, "`file`: Field required"),
        ({"files": [("file", DATA), ("file", DATA)]}, "Too many files"),
        ({"content": b"--y\r\nnonsense", "headers": form}, "form cannot be read"),
    ]:
        response = served[1].post("/v1/audio/transcriptions", **request)
        assert response.status_code == 400 and problem in response.json()["error"]["message"]


def test_on_the_server_a_damaged_file_fails_alone(served):
    clip = encoded(spoken("red")[0])
    files, results = [clip, clip[:30], clip, clip], {}

    def ask(index):
        results[index] = served[1].post("/v1/audio/transcriptions", files={"file": files[index]})

    threads = [threading.Thread(target=ask, args=[index]) for index in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert [results[i].json().get("text") for i in range(4)] == ["red", None, "red", "red"]
