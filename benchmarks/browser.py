"""Measure language models in Chromium, through the JavaScript package.

    npm ci --prefix export/web
    python benchmarks/browser.py smollm2.onnx smollm2.int8.onnx

The files take turns, and each round has a new browser. The page is not isolated, so it has one
thread. Memory is that of the tab's process, and needs Linux. Its resident size also counts
Chromium's own code, which all tabs share.
"""

import argparse
import http.server
import re
import shutil
import statistics
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

WEB = Path(__file__).parents[1] / "export/web"

PARAGRAPH = (
    "The old lighthouse stands on a rock at the mouth of the harbour. Its keeper climbs two "
    "hundred steps every evening, cleans the lamp, and writes the weather in a book. In winter the "
    "waves reach the windows of the first floor, and the boat that brings his food sometimes stays "
    "away for weeks. "
)

MEASURE = """async ([url, paragraph]) => {
    const { load } = await import("./index.js");
    const seconds = async (work) => {
        const start = performance.now();
        await work();
        return (performance.now() - start) / 1000;
    };
    let model;
    const opening = await seconds(async () => (model = await load(url)));
    const write = (prompt, count, options) =>
        model.generate(prompt, {
            max_new_tokens: count, min_new_tokens: count, do_sample: false, ...options });
    // Tokens a second, after the first. The second call finds the prompt in the cache.
    const rate = async (prompt, options) => {
        await write(prompt, 1);
        const first = await seconds(() => write(prompt, 1));
        return 48 / ((await seconds(() => write(prompt, 49, options))) - first);
    };

    await write("The browser optimizes code that has run for a while.", 16);
    const long = paragraph.repeat(8);
    const prefill = model.tokenizer.encode(long).length / (await seconds(() => write(long, 1)));
    const results = {
        "Opens in seconds": opening,
        "Prefill, tokens/s": prefill,
        "Tokens/s after 500": await rate(long, { speculate: false }),
        "Tokens/s after 5": await rate("The history of Rome begins", { speculate: false }),
        "The same, speculating": await rate("The history of Rome begins"),
        "Repeating, speculating": await rate(`${paragraph}\\n\\nAgain:\\n\\nThe old lighthouse`),
    };
    await model.close();
    return results;
}"""


def serve(files):
    """The package's folder, and under /models/N/ the folder of each file."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            match = re.match(r"/models/(\d+)(/.*)", path)
            self.directory = str(files[int(match[1])].parent if match else WEB)
            return super().translate_path(match[2] if match else path)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/"


def megabytes(processes):
    """The largest one's private and resident memory."""
    statuses = [Path(f"/proc/{number}/status").read_text() for number in processes]
    return [
        max(int(re.search(rf"{name}:\s*(\d+)", x)[1]) for x in statuses) * 1024 / 1e6
        for name in ("RssAnon", "VmRSS")
    ]


def measure(playwright, address, url):
    with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        page = browser.new_page()
        page.goto(address)
        found = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        tabs = [process["id"] for process in found if process["type"] == "renderer"]
        sizes, done = [megabytes(tabs)], threading.Event()

        def watch():  # Chromium resets the kernel's own record of the peak now and then.
            while not done.wait(0.05):
                sizes.append(megabytes(tabs))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        results = page.evaluate(MEASURE, [url, PARAGRAPH])
        done.set()
        watcher.join()
    private, resident = map(max, zip(*sizes, strict=True))
    return results | {"Peak private MB": private, "Peak resident MB": resident}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+", help="Exports of a language model.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    address, rounds = serve(arguments.files), []
    urls = [f"models/{index}/{file.name}" for index, file in enumerate(arguments.files)]
    with sync_playwright() as playwright:
        for _ in range(arguments.rounds):
            rounds.append([measure(playwright, address, url) for url in urls])

    print(f"| Median of {len(rounds)} | {' | '.join(file.name for file in arguments.files)} |")
    print("|---" * (len(urls) + 1) + "|")
    for name in rounds[0][0]:
        medians = (statistics.median(x[name] for x in own) for own in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(f'{median:.1f}' for median in medians)} |")


if __name__ == "__main__":
    main()
