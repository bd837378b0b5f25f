import argparse
import os
from collections.abc import Sequence

import torch

from experiments import bench
from experiments.bench import growth, scan, step
from harness import cli, results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m experiments.bench",
        description=bench.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("what", choices=["flops", "scan", "step", "growth", "gpu"])
    parser.add_argument(
        "--model", choices=["clip", "siglip2"], help="the shape (default: both; growth: clip)"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...")
    parser.add_argument("--batch-size", type=int, default=25, help="for flops and step (default: 25)")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender (default: 5)")
    parser.add_argument("--compile", action="store_true", help="step: add the compiled step; growth: use it")
    args = parser.parse_args(argv)
    if min(args.batch_size, args.rounds) < 1:
        parser.error("--batch-size and --rounds must be at least 1")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts CPU memory is talkative
    with cli.plain_errors():
        device = cli.find_device(args.device)
        if args.what == "gpu" and device.type != "cuda":
            raise ValueError("gpu needs a CUDA device; the other benchmarks also run on a CPU")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        versions = ", ".join(" ".join(pair) for pair in results.versions().items())
        cli.answer(f"{name}, {torch.get_num_threads()} threads; {versions}")
        models = [args.model] if args.model else ["clip", "siglip2"]
        try:
            if args.what == "flops":
                step.flops(models, args.batch_size)
            if args.what in ("scan", "gpu"):  # compiling the loop is too slow for the short tour
                scan.compare(device, args.rounds, compile_loop=args.what == "scan")
            if args.what == "gpu":
                models, args.compile = models[:1], True
            if args.what in ("step", "gpu"):
                for model in models:
                    step.compare(model, device, args.batch_size, args.rounds, args.compile)
            if args.what in ("growth", "gpu"):
                growth.measure(models[0], device, args.compile, short=args.what == "gpu")
        except ModuleNotFoundError as error:
            raise ValueError(f'this benchmark needs {error.name}: pip install -e ".[dev]"') from None


if __name__ == "__main__":
    main()
