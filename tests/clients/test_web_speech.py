"""Recordings in the JavaScript package, against what was spoken and against Python."""

import base64
import itertools
import shutil
import struct

import numpy as np
import pytest
import tones
from clients.web_running import copy_package, loaded, opened, script, serving_page
from sounds import PIECES, RATE, WORDS, Scripted, encoded, in_turns, spoken, talk, text_of
from support import TESTS

from keras_xformer.inputs.audio import MAX_HOURS
from keras_xformer.inputs.audio_windows import Window
from keras_xformer.tasks.segmenting import Span, segments_of, timed_like, without_overlap

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

MODEL = TESTS / "golden/4/transcriber.onnx"
TALK = talk(8)
UNPACKING = """
    const bytesOf = (text) => Uint8Array.from(atob(text), (x) => x.charCodeAt(0));
    const floatsOf = (text) => new Float32Array(bytesOf(text).buffer);
    const failure = (error) => `${error.name}: ${error.message}`;
"""
SCRIPTED = """
    import { readFileSync } from "node:fs";
    import { scripted } from "./scripted-transcriber.js";
    const again = (id, count) => Array(count).fill(id);
    const FAULTS = {
        looping: (words, time) => [time(0), ...again(0, 999)],
        "looping to an end": (words, time) => [time(0), ...again(1, 70), time(words.at(-1).end)],
        "stopping early": (words, time) => {
            const last = words.findIndex((x, i) => i > 1 && x.start - words[i - 1].end > 0.3);
            return [...words.slice(0, last), time(words[last - 1].end + 0.1)];
        },
        skipping: (words) => words.slice(0, 2),
    };
    const results = [];
    for (const { path, fault, options, ...changes } of request.cases) {
        const spoil = (x, search, time) => (fault && !search ? FAULTS[fault](x, time) : x);
        const manifest = { ...request.manifest, ...changes };
        const { model, searches } = await scripted({ ...request, manifest }, spoil);
        const samples = new Float32Array(new Uint8Array(readFileSync(path)).buffer);
        const seconds = [];
        const all = { sample_rate: 16000, progress: (x) => seconds.push(x), ...options };
        const found = await model.transcribe(samples, all).catch((x) => ({ error: x.message }));
        results.push({ ...found, searches, seconds });
    }
    console.log(JSON.stringify(results));
"""
BY_LOUDNESS = {"options": {"find_speech": False}}  # Silero's model tires of a made-up voice.
FROM_SCRATCH = {"languages": {}, "first_timestamp_id": None}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = copy_package(tmp_path_factory.mktemp("speech") / "web")
    shutil.copy(TESTS / "clients/scripted-transcriber.js", folder)
    return folder


def in_base64(data):
    return base64.b64encode(data).decode()


def scripted(web, *cases):
    """Each case is a script or samples, with changes to the manifest, a `fault` or `options`."""
    requests = []
    for index, (sound, changes) in enumerate(cases):
        samples = spoken(sound)[0] if isinstance(sound, str) else sound
        np.float32(samples).tofile(path := web / f"{index}.raw")
        requests.append({"path": path, **changes})
    names = "sample_rate window_seconds max_length languages first_timestamp_id".split()
    manifest = {name: getattr(Scripted, name) for name in names}
    request = {"pieces": PIECES, "lengths": WORDS, "manifest": manifest, "cases": requests}
    return script(web, SCRIPTED, request)


def assert_timed(found, words):
    """Each segment begins with its first word, and is of subtitle length."""
    starts, done, segments = spoken(words)[1], 0, found["segments"]
    assert " ".join(x["text"] for x in segments) == found["text"] == text_of(words)
    for segment in segments:
        assert segment["start"] == pytest.approx(starts[done], abs=0.25)
        done += len(segment["text"].split())
        assert starts[done - 1] < segment["end"] <= segment["start"] + 7
    assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(segments))


def test_a_long_recording_is_cut_at_its_pauses_and_timed(web):
    long, clip = f"9 {TALK} 30 red 3 dog", "red 0.1 cat 2 dog 0.1 green 2 red"
    unbroken, words = " 0.08 ".join(["red", "dog", "cat", "green"] * 7), "red 0.25 dog 1 cat 0.5"
    clips = FROM_SCRATCH | BY_LOUDNESS | {"clip_seconds": [0.4, 0.6]}
    found = scripted(
        web, (long, BY_LOUDNESS), (clip, BY_LOUDNESS), (unbroken, BY_LOUDNESS), (words, clips)
    )
    for transcript, said in zip(found, (long, clip, unbroken, words), strict=True):
        assert_timed(transcript, said)
        seconds = len(spoken(said)[0]) / RATE
        assert [transcript["duration"], sum(transcript["seconds"])] == pytest.approx(
            [seconds] * 2, abs=0.001
        )
    assert len(found[0]["searches"]) <= 5  # The long pauses take no window.
    assert max(x["seconds"] for x in found[0]["searches"]) <= Scripted.window_seconds
    assert [x["isTimed"] for x in found[1]["searches"]] == [0, 1]
    assert [x["seconds"] < 0.7 for x in found[3]["searches"]] == [True] * 3


def test_the_windows_and_the_segments_are_those_of_python(web):
    cases = [
        (f"9 {TALK} 30 red 3 dog", {}),
        ("red 0.1 cat 2 dog 0.1 green 2 red", {}),
        (in_turns("en en de de de de de en en"), {"window_seconds": 12, "translates": True}),
        (TALK, FROM_SCRATCH | {"clip_seconds": [2, 3]}),
    ]
    found = scripted(web, *((words, changes | BY_LOUDNESS) for words, changes in cases))
    for transcript, (words, changes) in zip(found, cases, strict=True):
        model = Scripted(**changes)
        (expected,) = model.transcribe([(spoken(words)[0], RATE)], find_speech=False, batch_size=1)
        lengths = sorted(round(x["seconds"] * RATE) for x in transcript.pop("searches"))
        assert lengths == sorted(batch.shape[1] for batch, _ in model.calls)
        del transcript["seconds"]
        assert transcript == expected.as_dict() | {"score": pytest.approx(expected.score)}


def test_any_text_is_segmented_as_in_python(web):
    code = """
        import { segmentsOf, timedLike, withoutOverlap } from "./speech/segments.js";
        import { Window } from "./speech/windows.js";
        const results = request.map(({ frames, spans, text }) => {
            const window = new Window(frames.map(([time, speaking]) => ({ time, speaking })));
            const timed = timedLike(text, spans, frames.length);
            return [spans, timed, withoutOverlap(text, spans)].map((x) => segmentsOf(window, x));
        });
        console.log(JSON.stringify(results));
    """
    random, cases, expected = np.random.default_rng(0), [], []
    words = [f" {x}" for x in "so we went, home. Mr. J. Über-all É. why? 3.5 — да. क्या".split()]
    for _ in range(100):
        speaking = np.repeat(np.arange(30) % 2 > 0, random.integers(1, 40, 30))
        skips = 2 * (random.random(len(speaking)) < 0.005) * ~speaking
        times = np.cumsum(0.032 + skips)
        texts = [
            "".join(random.choice([*words, "今天", "好。"], random.integers(1, 30))) for _ in "abc"
        ]
        places = np.sort(random.choice(len(times), (6,), replace=False)).reshape(3, 2).tolist()
        spans = [Span(x, *place) for x, place in zip(texts, places, strict=True)]
        text = "".join([*texts[::2], texts[0][:9]])
        frames = [*zip(times.tolist(), speaking.tolist(), strict=True)]
        cases.append({"frames": frames, "spans": [x._asdict() for x in spans], "text": text})
        window = Window(np.zeros(len(times)), times, speaking, 1)
        forms = spans, timed_like(text, spans, len(times)), without_overlap(text, spans)
        expected.append([[x._asdict() for x in segments_of(window, own)] for own in forms])
    for found, own in zip(script(web, code, cases), expected, strict=True):
        assert found == own


def test_silence_and_noise_give_no_words_and_a_tone_only_where_it_may(web):
    white, times = np.random.default_rng(0).normal(0, 0.1, 9 * RATE), np.arange(RATE) / RATE
    hum, tone = (0.3 * np.sin(2 * np.pi * hertz * times) for hertz in (50, 440))
    sounds = [np.zeros(0), np.zeros(RATE), np.full(9 * RATE, 0.2), white, white[:RATE], hum]
    cases = [(sound, kind) for sound in sounds for kind in ({}, FROM_SCRATCH)]
    tone = tone[: round(WORDS["red"] * RATE)]
    asked = [(tone, FROM_SCRATCH), (tone, BY_LOUDNESS)]
    *silent, learned, forced = scripted(web, *cases, (tone, {}), *asked)
    for found in silent:
        assert [found[x] for x in ("text", "language", "segments", "searches")] == [
            "",
            None,
            [],
            [],
        ]
    assert learned["text"] == forced["text"] == "red"


def test_a_bad_window_is_mended_and_a_language_is_kept(web):
    faults = ["looping", "looping to an end", "stopping early", "skipping"]
    *mended, looping, german, told, unknown = scripted(
        web,
        *((TALK, BY_LOUDNESS | {"fault": fault, "window_seconds": 12}) for fault in faults),
        ("red", {"fault": "looping"}),
        (f"9 rot 0.1 {TALK}", BY_LOUDNESS),
        ("red", {"options": {"language": "de-AT"}}),
        ("red", {"options": {"language": "fr"}}),
    )
    assert [(x["text"], x["finish_reason"]) for x in mended] == [(text_of(TALK), "stop")] * 4
    assert (looping["text"], looping["finish_reason"]) == ("red", "length")
    assert german["language"] == told["language"] == "de"
    first, *later = (x["language"] for x in german["searches"])
    assert first == 0 and later == [0, Scripted.languages["de"]] * (len(later) // 2) and later[2:]
    assert [x["language"] for x in told["searches"]] == [Scripted.languages["de"]]
    assert "They are de, en" in unknown["error"]


def test_resampling_keeps_a_tone_and_drops_one_that_the_new_rate_cannot_hold(web):
    code = """
        import { resampled } from "./media/sample-rate.js";
        const tone = (rate, hertz) => (_, index) => Math.sin((2 * Math.PI * hertz * index) / rate);
        const results = request.map(([rate, hertz]) => {
            const samples = Float32Array.from({ length: rate / 10 }, tone(rate, hertz));
            return [...resampled(samples, rate, 16000)];
        });
        console.log(JSON.stringify(results));
    """
    kept = [(rate, 2500) for rate in (8000, 11030, 44100, 48000, 96010)]
    *found, aliased = np.array(script(web, code, [*kept, (44100, 10_000)]))[:, 100:-100]
    expected = np.sin(2 * np.pi * 2500 * np.arange(1600) / 16000)[100:-100]
    assert np.abs(np.array(found) - expected).max() < 1e-3 and np.abs(aliased).max() < 1e-3


def test_node_transcribes_samples_as_python_does_and_explains_all_else(web):
    rate, words = loaded(MODEL).sample_rate, ["low high", "middle", "high low middle"]
    long = np.concatenate([np.pad(tones.spoken(text, rate), rate) for text in words])
    code = """
        import { load } from "./index.js";
        const model = await load(request.model);
        const [long, clip] = request.sounds.map(floatsOf);
        const results = [await model.transcribe([long, request.rate], { num_beams: 2 })];
        const whole = Int16Array.from(clip, (x) => x * 2 ** 15);
        for (const form of [clip, whole, new Float64Array(whole), [clip, clip.map((x) => -x)]]) {
            results.push(await model.transcribe(form, { sample_rate: 44100 }));
        }
        const mistakes = [
            new Uint8Array(9),
            "talk.mp3",
            clip,
            [clip, 16],
            [Float32Array.of(NaN), 8000],
            [new Int8Array(request.hours * 3601 * 1000), 1000],
        ];
        const errors = await Promise.all(mistakes.map((x) => model.transcribe(x).catch(failure)));
        errors.push(await load(request.model, { voiceModel: "absent.onnx" }).catch(failure));
        await model.close();
        errors.push(await model.transcribe([clip, 44100]).catch(failure));
        console.log(JSON.stringify([results, errors]));
    """
    sounds = [in_base64(x.tobytes()) for x in (long, tones.spoken(words[0], 44100))]
    request = {"model": MODEL, "sounds": sounds, "rate": rate, "hours": MAX_HOURS}
    (found, *clips), errors = script(web, UNPACKING + code, request)
    (expected,) = loaded(MODEL).transcribe([(long, rate)], num_beams=2)
    assert found.keys() == expected.as_dict().keys()
    assert [x["text"] for x in found["segments"]] == [x.text for x in expected.segments]
    times = [(x["start"], x["end"]) for x in found["segments"]]
    np.testing.assert_allclose(times, [x[:2] for x in expected.segments], atol=0.2)
    assert [x["text"] for x in (found, *clips)] == [expected.text, *[words[0]] * 4]
    assert len(expected.segments) == 3
    for error, message in zip(
        errors,
        [
            "TypeError: Only a browser's page can decode",
            "with the option sample_rate, but it is of type string",
            "InputError: The recording's samples do not say how many make a second",
            "has a sample rate of 16, but",
            "NaN or infinite",
            f"longer than the limit of {MAX_HOURS} hours",
            "give that file as the option voiceModel",
            "The model is closed",
        ],
        strict=True,
    ):
        assert message in error


def test_whispers_graph_is_told_its_language_and_asked_for_times(web):
    code = """
        import { load } from "./index.js";
        const [model, results] = [await load(request.model), []];
        for (const [sound, options] of request.calls) {
            results.push(await model.transcribe([floatsOf(sound), request.rate], options));
        }
        console.log(JSON.stringify(results));
    """
    model = loaded(path := TESTS / "golden/4/whisper.onnx")
    clip, rate = tones.spoken("low high", model.sample_rate), model.sample_rate
    long = np.pad(clip, (0, round(model.window_seconds * rate)))
    options = {"find_speech": False}
    calls = [(clip, options), (clip, options | {"language": "de"}), (long, options)]
    packed = [(in_base64(sound.tobytes()), own) for sound, own in calls]
    found = script(web, UNPACKING + code, {"model": path, "rate": rate, "calls": packed})
    expected = [model.transcribe([(sound, rate)], **own)[0] for sound, own in calls]
    assert [(x["text"], x["language"]) for x in found] == [x[:2] for x in expected]
    assert [x["score"] for x in found] == pytest.approx([x.score for x in expected], abs=1e-3)
    assert len({x.score for x in expected}) == 3


def test_a_browser_decodes_files_and_refuses_a_long_one_and_a_playlist(web):
    code = """async ([files, refused]) => {
        UNPACKING
        const model = await (await import("./index.js")).load("transcriber.onnx");
        const [texts, errors] = [[], []];
        for (const file of files) texts.push((await model.transcribe(bytesOf(file))).text);
        const context = new OfflineAudioContext(1, 1, 48000);
        const sound = await context.decodeAudioData(bytesOf(files[0]).buffer);
        texts.unshift((await model.transcribe(sound)).text);
        const decode = BaseAudioContext.prototype.decodeAudioData;
        for (const file of refused) {
            let decodings = 0;
            BaseAudioContext.prototype.decodeAudioData = function (buffer) {
                decodings += 1;
                return decode.call(this, buffer);
            };
            const error = await model.transcribe(new Blob([bytesOf(file)])).catch(failure);
            errors.push([error, decodings]);
        }
        return [texts, errors];
    }""".replace("UNPACKING", UNPACKING)
    text = "low high"
    stereo = np.stack([tones.spoken(text, 44100)] * 2)
    files = [
        encoded(stereo, 44100, layout="stereo"),
        encoded(stereo, 44100, "mp3", "libmp3lame", "stereo"),
        encoded(tones.spoken(text, 48000), 48000, "webm", "libopus"),
        flac := encoded(tones.spoken(text), 8000, "flac", "flac"),
        b"",
    ]
    long = flac[:22] + struct.pack(">I", 3 * 3600 * 8000) + flac[26:]  # Its header's samples.
    shutil.copy(MODEL, web)
    with serving_page(web) as site, opened(site) as page:
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{site[1]}named.ts\n".encode()
        requests = []
        page.on("request", lambda request: requests.append(request))
        refused = [long, playlist, files[0][:30]]
        texts, errors = page.evaluate(code, [[*map(in_base64, x)] for x in (files, refused)])
    assert texts == [text] * 5 + [""]
    damaged = "InputError: The recording is damaged, or in a format that this browser lacks."
    too_long = "InputError: The recording is longer than the limit of 2 hours. Split it."
    assert errors == [[too_long, 0], [damaged, 1], [damaged, 1]]
    assert requests and not [x for x in requests if "named" in x.url]
