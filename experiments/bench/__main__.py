import os
from collections.abc import Sequence

import torch

from experiments import bench
from experiments.bench import first_run, growth, precision, scan, step
from harness import cli, hardware, results


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.new_parser(bench.__doc__, prog="python -m experiments.bench")
    parser.add_argument("what", choices=["flops", "operators", "scan", "step", "precision", "growth", "gpu"])
    parser.add_argument("--model", choices=["clip", "clip-b32", "siglip2"], help="default: clip and siglip2")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...")
    parser.add_argument("--batch-size", type=cli.count, default=25, help="for a step (default: 25)")
    parser.add_argument("--rounds", type=cli.count, default=5, help="timings of each contender (default: 5)")
    parser.add_argument("--compile", action="store_true", help="step: add the compiled step; growth: use it")
    parser.add_argument("--precision", choices=hardware.PRECISIONS, default="auto", help="for step")
    args = parser.parse_args(argv)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts CPU memory is talkative
    hardware.keep_freed_memory()
    with cli.plain_errors("interrupted"):
        device = hardware.find_device(args.device)
        if args.what == "gpu" and device.type != "cuda":
            raise ValueError("gpu needs a CUDA device; the other benchmarks also run on a CPU")
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        versions = ", ".join(" ".join(pair) for pair in results.versions().items())
        cli.answer(f"{name}, {torch.get_num_threads()} threads; {versions}")
        models = [args.model] if args.model else ["clip", "siglip2"]
        try:
            if args.what == "flops":
                step.flops(models, args.batch_size)
            if args.what == "operators":
                step.count_operators(models[0], args.batch_size)
            if args.what == "gpu":
                first_run.default_command(models[0], device)
                first_run.attention(device, args.batch_size)
            if args.what in ("scan", "gpu"):  # compiling the loop is too slow for the short tour
                scan.compare(device, args.rounds, compile_loop=args.what == "scan")
            if args.what == "gpu":
                models, args.compile = models[:1], True
            if args.what in ("step", "gpu"):
                for model in models:
                    step.compare(model, device, args.batch_size, args.rounds, args.compile, args.precision)
            if args.what == "precision":
                precision.compare(models[0], device, args.batch_size)
            if args.what in ("growth", "gpu"):
                growth.measure(models[0], device, args.compile, short=args.what == "gpu")
        except torch.OutOfMemoryError:  # in a check or an episode; a contender that does not fit is a row
            raise ValueError("the device ran out of memory; what is printed above still holds") from None
        except ModuleNotFoundError as error:
            raise ValueError(f'this benchmark needs {error.name}: pip install -e ".[dev]"') from None


if __name__ == "__main__":
    main()
