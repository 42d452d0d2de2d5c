"""Progress on standard error: a bar on a terminal, or periodic lines in a log."""

import sys

from tqdm import tqdm

LOG_INTERVAL_S = 10


def create_progress_bar(total: int | None, unit: str, *, show: bool = True) -> tqdm:
    if not show:
        return tqdm(disable=True)
    if sys.stderr.isatty():
        return tqdm(total=total, unit=f" {unit}", leave=False, dynamic_ncols=True)
    line_format = (
        "{n_fmt}/{total_fmt} {unit}, {elapsed} elapsed, {remaining} remaining\n"
        if total
        else "{n_fmt} {unit}\n"
    )
    return tqdm(total=total, unit=unit, mininterval=LOG_INTERVAL_S, miniters=1, bar_format=line_format)
