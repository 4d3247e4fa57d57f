"""Pack the weights of a run that was trained with few bits into a small file.

python quantize.py --out_dir=out/pyramid_bits-matrix_late_one_bit
"""

import argparse
from pathlib import Path

from filelock import FileLock

from nanopoly.checkpoint import load_checkpoint, load_model, save_checkpoint
from nanopoly.errors import run_command
from nanopoly.few_bits import pack, to_round


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", required=True, help="a run folder (its best.pt), or a .pt file")
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    args = parser.parse_args(argv)

    source = Path(args.out_dir).expanduser()
    saved = load_checkpoint(source)
    bits = saved["config"]["weight_bits"]
    if "packed" in saved:
        raise ValueError(f"{source} is packed already")
    if not 1 <= bits <= 8:
        raise ValueError(f"packing needs a run with --weight_bits from 1 to 8, not {bits:g}")
    unrounded = saved | {"config": saved["config"] | {"weight_bits": 0}}  # pack() does the rounding
    model, _ = load_model(unrounded, ffn_file=args.ffn_file)

    # Tied weights have two names. Going by the tensor, we pack and store them only once.
    by_id = {id(p): pack(p, bits) for p in to_round(model).values()}
    tensors = model.state_dict(keep_vars=True)
    packed = {name: by_id[id(p)] for name, p in tensors.items() if id(p) in by_id}
    floats = {name: tensor for name, tensor in saved["model"].items() if name not in packed}
    left_out = "format", "folder", "optimizers", "gradients", "progress", "wandb_id"
    kept = {key: saved[key] for key in saved if key not in left_out}
    name = "packed.pt" if source.name == "best.pt" else f"{source.stem}.packed.pt"
    path = source / "packed.pt" if source.is_dir() else source.with_name(name)
    with FileLock(path.with_name(".packing.lock")):  # or two at once would write one file
        save_checkpoint(path, **kept | dict(model=floats, packed=packed))

    in_weights = sum(len(entry["bytes"]) for entry in by_id.values())
    in_floats = sum(tensor.nbytes for tensor in floats.values())
    print(f"{path}: {path.stat().st_size:,} bytes, of which {in_weights:,} are packed weights")
    print(f"and {in_floats:,} are norms, biases and other tensors that training does not round")


if __name__ == "__main__":
    run_command(main)
