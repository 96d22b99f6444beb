"""Where each engine's weights lie in the work folder, and how its own converter makes them."""

import subprocess
import sys
from pathlib import Path

from engines import MODELS
from huggingface_hub import snapshot_download


def checkpoint(name):
    return Path(snapshot_download(MODELS[name], allow_patterns=["*.json", "model.safetensors"]))


def file_of(engine, name, work):
    """A file, or for CTranslate2 and onnxruntime-genai a folder."""
    family, _, form = engine.partition("-")
    if family in ("onnx", "baseline"):
        folder = work / "baseline" if family == "baseline" else work
        return folder / (f"{name}.{form}.onnx" if form else f"{name}.onnx")
    if family.startswith("llama.cpp"):
        return work / f"{name}.{form}.gguf"
    return work / f"{name}.{engine}"


def size_of(path):
    """In bytes, with any weights that lie beside it."""
    parts = path.iterdir() if path.is_dir() else path.parent.glob(f"{path.name}*")
    return sum(part.stat().st_size for part in parts)


def convert(engine, name, work, python=sys.executable, llama_cpp=None):
    """Makes the engine's file, unless it is there. `python` is the one that runs the engine."""
    family, _, form = engine.partition("-")
    if (path := file_of(engine, name, work.absolute())).exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)

    def call(*arguments):
        # Elsewhere, since `-m` would find this checkout before another Python's own package.
        subprocess.run([python, *arguments], cwd=work, stdout=sys.stderr, check=True)

    if family in ("onnx", "baseline"):
        options = []
        if form == "portable":
            options = ["--portable"]
        elif form:
            options = ["--quantize", form, "--sample", f"{name}.sample.txt"]
        call("-m", "keras_xformer", "export", MODELS[name], path, *options)
    elif family == "ctranslate2":
        from ctranslate2.converters import TransformersConverter

        converter = TransformersConverter(MODELS[name], copy_files=["tokenizer.json"])
        converter.convert(str(path), quantization=form or "float32")
    elif family == "genai":
        # By default it would work out the logits of every token of a prompt.
        options = ["-e", "cpu", "--extra_options", "prune_lm_head=true", "hf_token=false"]
        builder = ("-m", "onnxruntime_genai.models.builder")
        call(*builder, "-i", checkpoint(name), "-o", path, "-p", form or "fp32", *options)
    elif family.startswith("llama.cpp") and form == "f32":
        script = llama_cpp.absolute() / "vendor/llama.cpp/convert_hf_to_gguf.py"
        call(script, checkpoint(name), "--outtype", "f32", "--outfile", path)
    elif family.startswith("llama.cpp"):
        import llama_cpp as library

        whole = convert("llama.cpp-f32", name, work, python, llama_cpp)
        settings = library.llama_model_quantize_default_params()
        settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{form.upper()}")
        if library.llama_model_quantize(bytes(whole), bytes(path), settings):
            sys.exit(f"llama.cpp could not write {path}.")
    return path
