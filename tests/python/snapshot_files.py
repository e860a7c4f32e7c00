"""Takes snapshots apart and puts them together by docs/snapshot-format.md, without the library."""

import json

import numpy as np
import safetensors.numpy

from reference import rotate
from tightkv._core import digest

SEGMENT = 65536
TENSORS = ["layers", "lanes", "protected", "pages", "blocks", "extra"]
DTYPES = {"int64": "I64", "uint8": "U8"}
ATTACHMENTS = ["query_moments", "home_anchor", "tally", "policy_memory"]
ATTACHMENTS += ["balance", "query_sample", "summaries"]
ATTACHMENTS += ["tally_changes", "earlier_memory", "last_call"]
VERSION_1_COLUMNS = {
    "layers": "length horizon",
    "lanes": "pages query_moments home_anchor tally policy_memory",
    "pages": "first last count capacity anchors listed has_home",
}
IF_ABSENT = {
    "layers": {"horizon": 0, "edited": 0, "new_defaults": 0, "scored": 0},
    "lanes": dict.fromkeys(ATTACHMENTS, -1),
    "pages": dict.fromkeys(
        ["listed", "has_home", "start", "turn", "shares", "gaps", "balanced"], 0
    ),
}
BITS = {"exact": 0, "int8": 8, "int4": 4, "int3": 3, "int2": 2}


def metadata_of(snapshot):
    return json.loads(snapshot[8 : 8 + int.from_bytes(snapshot[:8], "little")])["__metadata__"]


def take_apart(snapshot):
    """The metadata, and tensors that may be edited. A table is a dict, with every column."""
    metadata, stored = metadata_of(snapshot), safetensors.numpy.load(snapshot)
    tensors = {name: stored[name].copy() for name in TENSORS}
    for table, defaults in IF_ABSENT.items():
        names = VERSION_1_COLUMNS[table] if metadata["version"] == "1" else metadata.pop(table)
        cells = tensors[table].astype(np.int64)
        tensors[table] = {name: np.full(len(cells), value) for name, value in defaults.items()}
        tensors[table] |= zip(names.split(), cells.T, strict=True)
    return metadata, tensors


def put_together(metadata, tensors):
    """Laid out as version 2, with correct checksums, whatever the rest holds."""
    header_bytes = 4096
    metadata = {table: " ".join(tensors[table]) for table in IF_ABSENT} | metadata
    tensors = tensors | {table: np.stack([*tensors[table].values()], 1) for table in IF_ABSENT}
    data = b"".join(tensor.tobytes() for tensor in tensors.values())
    segments = -(-(header_bytes + len(data)) // SEGMENT)
    tensors["checksums"] = np.empty((segments, 16), np.uint8)
    header, offset = {"__metadata__": metadata}, 0
    for name, tensor in tensors.items():
        offsets = [offset, offset := offset + tensor.nbytes]
        dtype = DTYPES[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode().ljust(header_bytes - 8)
    body = np.frombuffer(len(text).to_bytes(8, "little") + text + data, np.uint8)
    return body.tobytes() + b"".join(digest(body[i * SEGMENT :][:SEGMENT]) for i in range(segments))


def decode(snapshot):
    """(positions, keys, values) of every token held, for each lane."""
    return [tokens for _, tokens, _ in _lanes(snapshot)]


def decode_summaries(snapshot):
    """(positions, keys, values, what is added to each logit) of the summaries, for each lane."""
    lanes = []
    for layer, _, attachments in _lanes(snapshot):
        block = _Bytes(attachments["summaries"])
        count = block.take(np.int32, 16)[0] if block.rest else 0
        parts = [[np.empty((0, *x)) for x in ([], [layer["head_dim"]], [layer["value_dim"]], [])]]
        for first in range(0, count, 64):
            own = min(count - first, 64)
            offsets = block.take(np.float32, 64)[:own] * np.log(2)
            shape = {"count": own, "capacity": -(-own // 16) * 16, "anchors": 0, "listed": 1}
            parts.append([*_page(block, layer, IF_ABSENT["pages"] | shape), offsets])
        lanes.append([np.concatenate(arrays) for arrays in zip(*parts, strict=True)])
    return lanes


def kept_counts(snapshot):
    """For each lane, the tokens that count as kept: those held, and the summaries."""
    return [
        len(tokens[0]) + len(summaries[0])
        for tokens, summaries in zip(decode(snapshot), decode_summaries(snapshot), strict=True)
    ]


def _lanes(snapshot):
    """The settings, tokens and attachments of each."""
    metadata, tensors = take_apart(snapshot)
    settings = json.loads(metadata["settings"])
    blocks = _Bytes(tensors["blocks"])
    pages, rows = _rows(tensors["pages"]), _rows(tensors["lanes"])
    for index in range(settings["layers"]):
        layer = {name: v[index] if isinstance(v, list) else v for name, v in settings.items()}
        for _ in range(layer["kv_heads"]):
            row = next(rows)
            decoded = [_page(blocks, layer, next(pages)) for _ in range(row["pages"])]
            tokens = [np.concatenate(arrays) for arrays in zip(*decoded, strict=True)]
            yield layer, tokens, {x: blocks.take(np.uint8, max(row[x], 0)) for x in ATTACHMENTS}


def _rows(table):
    for row in zip(*table.values(), strict=True):
        yield dict(zip(table, map(int, row), strict=True))


class _Bytes:
    def __init__(self, array):
        self.rest = self.page = array.tobytes()

    def take(self, dtype, *shape):
        if dtype == "bfloat16":
            return (self.take(np.uint16, *shape).astype(np.uint32) << 16).view(np.float32)
        array = np.frombuffer(self.rest, dtype, np.prod(shape))
        self.rest = self.rest[array.nbytes :]
        return array.reshape(shape)


def _page(blocks, layer, page):
    if page["shares"]:
        blocks.rest = blocks.page
    blocks.page = blocks.rest
    capacity, anchors = page["capacity"], page["anchors"]
    slots = slice(page["start"], page["start"] + page["count"])
    if page["listed"]:
        positions = blocks.take(np.int32, capacity)[slots]
    else:
        span = range(page["last"] - page["first"] + 1)
        positions = np.array([page["first"] + i for i in span if not page["gaps"] >> i & 1])
    ids = blocks.take(np.uint8, 64) if anchors > 1 else np.zeros(64, int)
    factors = 1
    if page["balanced"]:
        balance = blocks.take(np.int8, -(-layer["head_dim"] // 64) * 64)[: layer["head_dim"]]
        factors = 2.0 ** (8 + balance // 16) * (1 + balance % 16 / 16)
    result = [positions]
    for is_key, dim, format in [(True, "head_dim", "format"), (False, "value_dim", "value_format")]:
        width, bits = -(-layer[dim] // 32) * 32, BITS[layer[format]] if anchors else 0
        if bits:
            scales, gains = blocks.take("bfloat16", 64, 1), blocks.take(np.int8, 64, 1)
            anchor = blocks.take("bfloat16", anchors, width)[ids]
            codes = _codes(blocks, bits, width, 64).T if is_key else _codes(blocks, bits, 64, width)
            tokens = 64 * _unrotate(gains / 32 * anchor + scales * (codes - (2**bits - 1) / 2))
        elif is_key:
            tokens = blocks.take(layer["dtype"], width, capacity).T
        else:
            tokens = blocks.take(layer["dtype"], capacity, width)
        result.append(tokens[slots, : layer[dim]].astype(np.float64))
    result[1] *= factors
    if page["turn"]:
        rope = np.array(layer["rope"]["inv_freq"]), layer["rope"]["interleaved"]
        result[1] = rotate(result[1][:, None], [page["turn"]] * page["count"], *rope)[:, 0]
    return result


def _codes(blocks, bits, depth, columns):
    stored = blocks.take(np.uint8, depth // 32, bits, columns, 4).astype(int)
    codes = np.empty((depth, columns), int)
    for row in range(depth):
        words, quad = stored[row // 32, :, :, row % 4], row % 32 // 4
        if bits == 3 and quad >= 6:
            codes[row] = (words[quad - 6] >> 6) | ((words[2] >> quad & 1) << 2)
        else:
            word, place = divmod(quad, 8 // bits)
            codes[row] = (words[word] >> place * bits) % 2**bits
    return codes


def _unrotate(tokens):
    state, signs = 5919, []
    for _ in range(2048):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        signs.append(-1 if state >> 63 else 1)
    width = tokens.shape[1]
    block = 1 << width.bit_length() - 1
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(block)] for j in range(block)])
    hadamard = hadamard / np.sqrt(block)
    if block != width:
        tokens[:, -block:] = tokens[:, -block:] @ hadamard * signs[1024:][:block]
    tokens[:, :block] = tokens[:, :block] @ hadamard * signs[:block]
    return tokens
