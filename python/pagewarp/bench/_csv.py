"""Results in the columns of FlashInfer's benchmark."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pagewarp.bench._flags import Routine
from pagewarp.bench._report import Measurement, Result

COLUMNS = (
    *("routine", "median_time", "std_time", "tflops", "tb_per_sec", "backend", "resolved_backend"),
    *("s_qo", "s_kv", "head_dim_qk", "head_dim_vo", "head_dim_ckv", "head_dim_kpe", "causal"),
    *("q_dtype", "kv_dtype", "avg_actual_seq_len", "random_actual_seq_len", "is_var_seq"),
    *("cute_dsl_impl", "batch_size", "out_dtype", "num_qo_heads", "num_kv_heads", "page_size"),
    *("enable_pdl", "refcheck", "no_cuda_graph", "use_cupti", "allow_output_mismatch"),
    *("random_seed", "case_tag", "generate_repro_command", "repro_command"),
    *("device", "error", "mismatch"),
)


def write_csv(results: Sequence[Result], routines: Sequence[Routine], path: Path) -> None:
    """Only rows that were timed, so that every figure is a number."""
    by_name = {routine.case.name: routine for routine in routines}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            _row(by_name[result.case], result, result.measurement)
            for result in results
            if result.measurement and result.case in by_name
        )


def _row(routine: Routine, result: Result, measured: Measurement) -> dict[str, Any]:
    backend = result.impl.removeprefix("flashinfer-")
    keys = [keys for _, keys in routine.requests]
    return vars(routine.flags) | {
        "median_time": measured.us / 1e3,
        "std_time": measured.std_us / 1e3,
        "tflops": measured.tflops,
        "tb_per_sec": measured.bytes_moved / measured.us / 1e6,
        "backend": backend,
        "resolved_backend": None if backend == "auto" else backend,
        "avg_actual_seq_len": sum(keys) // len(keys),
        "use_cupti": False,
        "repro_command": routine.command if routine.flags.generate_repro_command else None,
        "device": result.device,
        "error": measured.error,
        "mismatch": measured.mismatch,
    }
