"""Time whisper-base on ten minutes of speech, beside faster-whisper. It needs Linux.

    python benchmarks/speech.py SENTENCES WORK_FOLDER --peer-python PYTHON [--rounds 3] [--hour]

faster-whisper 1.2 needs a PyAV older than ours, so give it an environment of its own.

The first run has piper (`pip install piper-tts`) read out English sentences from the file, one to a
line, with pauses of 0.2 to 1.5 seconds. It also converts the model for both sides. Each timing has
a process of its own, and runs from the path of a FLAC file to its segments. Loading is left out.
"""

import argparse
import difflib
import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from engines import MODELS
from model_files import convert

MODEL, RATE = "whisper-base", 16_000
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SIDES = ("ours", "batched", "batched-timed", "sequential")  # The last three are faster-whisper's.


def write_flac(path, pieces):
    import av

    with av.open(path, "w") as file:
        stream = file.add_stream("flac", RATE, layout="mono")
        for samples in pieces:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = RATE
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def synthesise(sentences, path, minutes):
    """Beside the recording, it writes each sentence with the time at which it begins."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    from keras_xformer.inputs.audio import samples_of

    voice = PiperVoice.load(*(hf_hub_download(VOICE[0], VOICE[1] + x) for x in ("", ".json")))
    random, pieces, script, length = np.random.default_rng(0), [], [], 0
    for line in sentences.read_text(encoding="utf-8").splitlines():
        if length > minutes * 60 * RATE:
            break
        if not re.fullmatch(
            r"[A-Z][a-z ,']{30,200}\.", line
        ):  # Names and numbers have no one spelling.
            continue
        (spoken,) = voice.synthesize(line)
        samples = 0.7 * samples_of((spoken.audio_float_array, spoken.sample_rate), RATE)
        script.append((line, (length + np.argmax(np.abs(samples) > 0.02)) / RATE))
        piece = np.pad(samples, (0, int(random.uniform(0.2, 1.5) * RATE)))
        pieces.append((piece + random.normal(0, 0.001, len(piece))).astype(np.float32))
        length += len(piece)
    write_flac(path, pieces)
    path.with_suffix(".json").write_text(json.dumps(script))


def spread_over_an_hour(recording, script):
    """The same sentences, with faint noise after each eighth."""
    from keras_xformer.inputs.audio import samples_of

    samples, cuts = samples_of(recording, RATE), [int((t - 0.1) * RATE) for _, t in script[8::8]]
    length = (3600 * RATE - len(samples)) // (len(cuts) + 1)
    noise = np.random.default_rng(0).normal(0, 0.001, length).astype(np.float32)
    pieces = (piece for speech in np.split(samples, cuts) for piece in (speech, noise))
    write_flac(path := recording.with_name("hour.flac"), pieces)
    return path, [(text, t + i // 8 * length / RATE) for i, (text, t) in enumerate(script)]


def model_file(side, precision, work):
    """CTranslate2 quantises as it loads, and our export makes up its own sample."""
    if side != "ours":
        return convert("ctranslate2", MODEL, work)
    if precision == "float32":
        return convert("onnx", MODEL, work)
    if not (path := work / f"{MODEL}.{precision}.onnx").exists():
        command = ["-m", "keras_xformer", "export", MODELS[MODEL], path, "--quantize", precision]
        subprocess.run([sys.executable, *command], check=True)
    return path


def open_side(side, path, precision, beams, threads):
    """A function from a recording's path to its segments."""
    if side == "ours":
        import keras_xformer as kx

        model = kx.load(path, threads=threads)
        return lambda file: model.transcribe([file], num_beams=beams)[0].segments
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(path, "cpu", compute_type=precision, cpu_threads=threads)
    if side != "sequential":
        model = BatchedInferencePipeline(model)
    options = {"beam_size": beams, "without_timestamps": side == "batched", "vad_filter": True}
    return lambda file: list(model.transcribe(file, **options)[0])


def run_side(job):
    """In a process of its own."""
    recording, transcribe = job.pop("recording"), open_side(**job)
    began = time.perf_counter()
    segments = [(x.start, x.end, x.text) for x in transcribe(recording)]
    seconds = time.perf_counter() - began
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"segments": segments, "seconds": seconds, "peak": peak * 1024 // 10**6}))


def measure(python, **job):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(job["threads"]))
    line = [python, __file__, "--side-job", json.dumps(job, default=str)]
    return json.loads(subprocess.check_output(line, env=os.environ | threads))


def judge(segments, script):
    """The word error rate, and how far each segment that opens a sentence begins from it."""
    import jiwer

    from keras_xformer.tasks.transcribe import normalized

    def words_and_starts(parts):
        words, starts = [], {}
        for text, start in parts:
            starts[len(words)] = start
            words += normalized(text).split()
        return words, starts

    wanted, true_starts = words_and_starts(script)
    found, starts = words_and_starts((text, start) for start, _, text in segments)
    blocks = difflib.SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
    same = ((a + i, b + i) for a, b, size in blocks for i in range(size))
    offsets = [abs(true_starts[a] - starts[b]) for a, b in same if a in true_starts and b in starts]
    return jiwer.wer(" ".join(wanted), " ".join(found)), offsets


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sentences", type=Path)
    parser.add_argument("work", type=Path, help="keeps the speech and the models for another run")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--beams", nargs="+", type=int, default=[1, 5])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1, help="the median is given")
    parser.add_argument("--peer-python", default=sys.executable, help="one with faster-whisper")
    parser.add_argument(
        "--hour", action="store_true", help="spread it over an hour, for the memory"
    )
    arguments = parser.parse_args()
    work = arguments.work
    work.mkdir(exist_ok=True)
    if not (recording := work / f"speech-{arguments.minutes}.flac").exists():
        synthesise(arguments.sentences, recording, arguments.minutes)
    script = json.loads(recording.with_suffix(".json").read_text())
    if arguments.hour:
        recording, script = spread_over_an_hour(recording, script)

    print("| Weights | Beams | Side | Seconds | WER | Segments | Starts off by | Peak MB |")
    print("|---|---|---|---|---|---|---|---|")
    for precision, beams in itertools.product(arguments.precisions, arguments.beams):
        results = {side: [] for side in arguments.sides}
        for side in [*arguments.sides] * arguments.rounds:
            python = sys.executable if side == "ours" else arguments.peer_python
            path = model_file(side, precision, work)
            job = {"side": side, "path": path, "precision": precision, "beams": beams}
            results[side] += [
                measure(python, **job, threads=arguments.threads, recording=recording)
            ]
        for side, (first, *_) in results.items():
            seconds = np.median([x["seconds"] for x in results[side]])
            wer, offsets = judge(first["segments"], script)
            starts = f"{np.median(offsets):.2f} s, at most {max(offsets):.2f}"
            print(
                f"| {precision} | {beams} | {side} | {seconds:.1f} | {wer:.2%} | "
                f"{len(first['segments'])} | {starts} | {first['peak']:,} |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side-job"]:
        run_side(json.loads(sys.argv[2]))
    else:
        main()
