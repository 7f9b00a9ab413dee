"""Small files that look like models, and the layouts in which people keep them."""

import hashlib
import json
import os

import gguf
import numpy as np


def write_gguf(path, architecture="llama", tensors=("output.weight",), texts=None, **figures):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"block_count": 1} | figures).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for key, text in (texts or {}).items():
        writer.add_string(key, text)
    for name in tensors:
        writer.add_tensor(name, np.ones(64, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def put_in_hub_cache(cache, repository, commit, *names):
    """As a download of these files at that commit leaves it. Returns the snapshot."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    for name in names:
        blob = write_gguf(folder / "blobs" / hashlib.sha256(f"{commit}{name}".encode()).hexdigest())
        (link := folder / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return folder / "snapshots" / commit


def put_in_ollama_store(store, manifest, **layers):
    """Moves each layer's file there. Returns their blobs."""
    (store / "blobs").mkdir(exist_ok=True)
    digests = {kind: f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}" for kind, file in layers.items()}
    listed = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digests[kind]} for kind in layers]
    (path := store / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return {kind: file.rename(store / "blobs" / digests[kind].replace(":", "-")) for kind, file in layers.items()}
