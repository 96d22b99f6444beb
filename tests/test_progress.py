"""The progress bar, on a pseudo-terminal. The tests draw it themselves, so none of them waits."""

import contextlib
import gzip
import logging
import os
import random
import re
import select
import sys
import threading
from unittest import mock

import pytest
from servers import GOLDEN
from support import run_code, word_pairs

import keras_xformer as kx
from keras_xformer import _progress
from keras_xformer._progress import counted, showing
from keras_xformer.cli import main
from keras_xformer.generation.sequences import TokenSequence

TEXTS = word_pairs(12)[0]
END = "<end>"


class Terminal:
    """Its `received` holds all that was written to it."""

    def __init__(self):
        self._main, other = os.openpty()
        self.stream, self.received = os.fdopen(other, "w", encoding="utf-8"), b""

    def wait_for(self, text):
        while text.encode() not in self.received:
            assert select.select([self._main], [], [], 60)[0], self.received
            self.received += os.read(self._main, 65536)

    def text(self):
        print(end=END, file=self.stream, flush=True)
        self.wait_for(END)
        self.received = self.received.replace(END.encode(), b"")
        return self.received.decode()

    def draw(self):
        _progress._draw()
        self.text()  # A terminal holds only so much that has not been read.

    def bars(self):
        """Each that was drawn, without the bar itself and the clock."""
        drawn = re.findall(r"\r([^\r\n]*?) \[\d\d:\d\d", self.text())
        return [re.sub(r" +\d+%\|.*\|", "", line) for line in drawn]

    def lines(self):
        """What a person sees now."""
        lines = []
        for written in self.text().split("\n"):
            line = ""
            for part in written.split("\r"):
                *erased, part = part.split("\x1b[K")
                line = "".join(erased) + part + ("" if erased else line[len(part) :])
            lines.append(line.rstrip())
        return lines

    def close(self):
        self.stream.close()
        os.close(self._main)


@pytest.fixture
def terminal(monkeypatch):
    """A function, because pytest takes standard error back between a fixture and its test."""

    def attach(by_thread=False):
        monkeypatch.setattr(sys, "stderr", screen.stream)
        if not by_thread:
            monkeypatch.setattr(_progress, "_start_drawing", lambda: None)
        return screen

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    with contextlib.closing(Terminal()) as screen:
        yield attach
        monkeypatch.undo()


def drawing_before(monkeypatch, screen, owner, name):
    function = getattr(owner, name)

    def draw_first(*args, **kwargs):
        screen.draw()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, draw_first)


CALLS = [
    ("3/translator.onnx", "translate", [TEXTS], "Translating"),
    ("3/tagger.keras", "tag", [TEXTS], "Tagging"),
    ("3/translator.onnx", "score", [TEXTS, TEXTS], "Scoring"),
    ("1/classifier.onnx", "classify", [TEXTS], "Classifying"),
    ("1/classifier.onnx", "probabilities", [TEXTS], "Classifying"),
    ("1/sentence_encoder.onnx", "embed", [TEXTS], "Embedding"),
    ("3/modernbert_reranker.onnx", "rank", ["red cat", TEXTS], "Ranking"),
    ("3/modernbert_reranker.onnx", "score_ranking", [TEXTS, TEXTS[:2], [0] * 12], "Scoring"),
    ("3/tagger.onnx", "tag", [TEXTS], "Tagging"),
    ("3/question_answerer.onnx", "answer", [["animal"] * 12, TEXTS], "Answering"),
    ("3/masked_language_model.onnx", "fill", [[f"{x} [MASK]" for x in TEXTS]], "Filling"),
    ("4/llama_steps.onnx", "generate", [TEXTS], "Generating"),
    ("4/generator.onnx", "generate", [[[3, 4]] * 12], "Generating"),
]


@pytest.mark.parametrize(("file", "method", "arguments", "title"), CALLS)
def test_a_method_counts_its_batches_in_one_bar(
    terminal, monkeypatch, file, method, arguments, title
):
    model = kx.load(GOLDEN / file)
    screen, follow = terminal(), _progress._Bar.follow

    def draw_at_each(*arguments):
        for item in follow(*arguments):
            screen.draw()
            yield item

    monkeypatch.setattr(_progress._Bar, "follow", draw_at_each)
    getattr(model, method)(*arguments, batch_size=4)
    counts = [int(re.fullmatch(rf"{title} (\d+)/12( \w+)?", bar)[1]) for bar in screen.bars()]
    assert counts == sorted(counts) and counts[0] == 0 and 8 <= counts[-1] < 12
    assert not [line for line in screen.lines() if title in line]


def test_one_long_reply_shows_its_tokens(terminal, monkeypatch):
    model, screen = kx.load(GOLDEN / "4/llama_steps.onnx"), terminal()
    drawing_before(monkeypatch, screen, TokenSequence, "add")
    model.generate(["red cat"], min_new_tokens=3, max_new_tokens=3)
    assert re.findall(r"0/1 \[.*?, token (\d+)]", screen.text()) == ["0", "1", "2"]


def test_a_short_call_a_log_and_a_callers_own_display_get_no_bar(terminal, monkeypatch, tmp_path):
    model, screen = kx.load(GOLDEN / "1/classifier.onnx"), terminal()
    drawing_before(monkeypatch, screen, model, "_run")
    model.classify(TEXTS, progress=lambda count: None)
    with monkeypatch.context() as patch:
        patch.setattr(_progress, "_DELAY_SECONDS", 3600)
        model.classify(TEXTS)
    with monkeypatch.context() as patch:
        patch.setenv("TERM", "dumb")
        model.classify(TEXTS)
    with (tmp_path / "log").open("w") as log, contextlib.redirect_stderr(log):
        model.classify(TEXTS)
    with contextlib.redirect_stderr(None):
        model.classify(TEXTS)
    logging.getLogger("keras_xformer").setLevel(logging.WARNING)
    try:
        model.classify(TEXTS)
    finally:
        logging.getLogger("keras_xformer").setLevel(logging.INFO)
    assert screen.text() == (tmp_path / "log").read_text() == ""
    model.classify(TEXTS)
    assert screen.bars()


def test_another_thread_neither_has_a_bar_nor_moves_one(terminal, monkeypatch):
    def classify_apart():
        (thread := threading.Thread(target=model.classify, args=[TEXTS])).start()
        thread.join()

    model, screen = kx.load(GOLDEN / "1/classifier.onnx"), terminal()
    drawing_before(monkeypatch, screen, model, "_run")
    classify_apart()
    assert screen.text() == ""
    with showing("Waiting"):
        classify_apart()
    assert set(screen.bars()) == {"Waiting"}


def test_the_thread_draws_during_one_long_step_and_ctrl_c_leaves_nothing(terminal, monkeypatch):
    def run_until_seen(*_):
        screen.wait_for("Classifying")
        screen.stream.write("^C")  # As the terminal echoes it.
        raise KeyboardInterrupt

    model, screen = kx.load(GOLDEN / "1/classifier.onnx"), terminal(by_thread=True)
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_DRAWS", 0.001)
    monkeypatch.setattr(model, "_run", run_until_seen)
    with pytest.raises(KeyboardInterrupt):
        model.classify(TEXTS)
    if drawer := _progress._drawer:
        drawer.join()
    assert screen.lines() == [""] and sys.stderr is screen.stream
    assert set(re.findall("\x1b..", screen.text())) == {"\x1b[K"}  # The cursor was never hidden.


def test_a_notice_gets_a_line_of_its_own_and_a_note_stays_text(terminal):
    screen = terminal()
    with showing("{bar} \x1b[2J") as count:
        count.note = "{n}\n\x1b]0;a\x07" + "long " * 99
        screen.draw()
        logging.getLogger("keras_xformer.data").warning("Mind this.")
        screen.draw()
        notice, bar = screen.lines()
    assert notice == "Mind this." and len(bar) < 80
    assert re.match(r"{bar} \\x1b\[2J \[\d\d:\d\d, {n}\\n\\x1b]0;a\\x07long", bar)
    assert screen.lines() == ["Mind this.", ""]


def test_inner_loops_fill_the_share_of_their_item_and_a_stream_takes_the_calls_total(terminal):
    screen = terminal()
    with showing("Scoring", 300):
        for _ in counted([100, 200], size=int):
            for _ in counted("ab", 2):
                screen.draw()
    assert screen.bars() == [f"Scoring {done}/300" for done in (0, 50, 100, 200)]


def test_a_bar_that_starts_again_says_so(terminal):
    screen = terminal()
    with showing("Reading"):
        list(counted("unseen", 6))
        for _ in range(2):
            for _ in counted("a", 1):
                screen.draw()
    assert screen.bars() == ["Reading 0/1", "Reading (pass 2) 0/1"]


def test_reading_counts_the_bytes_on_the_disk(terminal, tmp_path):
    text = random.Random(0).randbytes(1_000_000).hex("\n", 9) + "\n"
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(text.encode(), 1))
    screen, size = terminal(), path.stat().st_size
    with showing("Reading"):
        for _ in kx.TextFile(path).blocks():
            screen.draw()
    found = [re.fullmatch(rf"Reading ([\d,]+)/{size:,} bytes", bar) for bar in screen.bars()]
    counts = [int(match[1].replace(",", "")) for match in found]
    assert counts == sorted(counts) and counts[0] == 0 and counts[-1] > 0.8 * size


def test_a_vocabulary_counts_texts_that_do_not_know_their_number(terminal):
    class Texts:
        def __len__(self):
            raise NotImplementedError

        def __iter__(self):
            yield from TEXTS
            screen.draw()

    screen = terminal()
    kx.Tokenizer.train(Texts(), 50)
    assert screen.bars() == ["Learning a vocabulary 12 texts"]


@mock.patch.dict(os.environ)
def test_commands_keep_their_results_and_the_bar_apart(terminal, monkeypatch, tmp_path):
    path, screen = GOLDEN / "1/classifier.onnx", terminal()
    model = kx.load(path)
    labels = [x.label for x in model.classify(TEXTS)]
    (lines := tmp_path / "a.txt").write_text("\n".join(TEXTS) + "\n")
    (table := tmp_path / "a.tsv").write_text("\n".join(map("{}\t{}".format, TEXTS, labels)))
    drawing_before(monkeypatch, screen, type(model), "_run")
    monkeypatch.setattr(sys, "stdout", screen.stream)
    main(["predict", str(path), "--input", str(lines), "--batch-size", "4"])
    assert screen.bars() == [f"Predicting {done}/12 lines" for done in (0, 4, 8)]
    assert screen.lines() == [*labels, ""]
    main(["evaluate", str(path), "--data", str(table), "--batch-size", "4"])
    assert screen.bars()[3:] == [f"Evaluating {done}/12 examples" for done in (0, 4, 8)]
    assert not [line for line in screen.lines() if "Evaluating" in line]


def test_opening_has_a_clock_and_an_export_its_stage(terminal, monkeypatch, tmp_path):
    from keras_xformer.exporting import pipeline
    from keras_xformer.models import stored_sizes

    def stop(*_):
        screen.draw()
        raise KeyboardInterrupt

    screen = terminal()
    drawing_before(monkeypatch, screen, stored_sizes, "check_stored_sizes")
    monkeypatch.setattr(pipeline, "_trace", stop)
    with pytest.raises(KeyboardInterrupt):
        kx.load(GOLDEN / "3/tagger.keras", compile=False).export(tmp_path / "saved")
    assert screen.bars() == ["Opening the model", "Exporting"]
    assert ", Tracing and writing the model]" in screen.text() and screen.lines() == [""]


def test_keras_keeps_its_line_while_it_trains(terminal, monkeypatch):
    import keras

    def fit(self, **arguments):
        with showing("Scoring"):  # As a callback would.
            screen.draw()

    model, screen = kx.load(GOLDEN / "3/translator.keras"), terminal()
    model.compile()
    monkeypatch.setattr(keras.Model, "fit", fit)
    model.fit(TEXTS, TEXTS)
    assert screen.bars() == []
    model.fit(TEXTS, TEXTS, verbose=0)
    assert screen.bars() == ["Scoring"]


@pytest.mark.slow
def test_workers_leave_the_terminal_alone_and_a_short_call_imports_nothing():
    program = """
        import multiprocessing, os, sys
        import keras_xformer as kx
        from keras_xformer import _progress

        sys.stderr = os.fdopen(os.openpty()[1], "w")
        with _progress.showing("Short"):
            pass
        assert "tqdm" not in sys.modules
        _progress._DELAY_SECONDS = 0
        with _progress.showing("Long"):
            _progress._draw()
            multiprocessing.set_start_method("fork")  # The bar has not fixed it.
            with multiprocessing.Pool(1) as pool:
                print(_progress.can_show(), pool.apply(_progress.can_show))
    """
    assert run_code(program, TERM="xterm") == "True False\n"
